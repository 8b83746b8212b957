"""Pictures as the bytes of files, made by Pillow alone."""

import base64
import io

import PIL.Image


def picture(colour, size=(40, 32), kind="PNG", mode="RGB", **options):
    file = io.BytesIO()
    PIL.Image.new(mode, size, colour).save(file, kind, **options)
    return file.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data, kind="png"):
    return f"data:image/{kind};base64,{encoded(data)}"


RED = picture("red")
BLUE = picture("blue")
