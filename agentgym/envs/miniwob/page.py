"""Works a MiniWoB page with the mouse and the keyboard."""

import base64
import io
import time
from pathlib import Path
from typing import Literal, TypeAlias

import PIL.Image

from agentgym.envs.miniwob.view import Element, View
from agentgym.envs.miniwob.window import HEIGHT, WIDTH, Window

Key: TypeAlias = Literal[
    "Enter",
    "Tab",
    "Backspace",
    "Delete",
    "Escape",
    "ArrowUp",
    "ArrowDown",
    "ArrowLeft",
    "ArrowRight",
    "Home",
    "End",
    "Control+a",
    "Control+c",
    "Control+v",
]

_KEY_CODES = {
    "Backspace": 8,
    "Tab": 9,
    "Enter": 13,
    "Escape": 27,
    "End": 35,
    "Home": 36,
    "ArrowLeft": 37,
    "ArrowUp": 38,
    "ArrowRight": 39,
    "ArrowDown": 40,
    "Delete": 46,
}
_CONTROL = 2
_DRAG_STEPS = 5


class Page:
    """One episode's page. A method raises ValueError for what the agent got wrong."""

    def __init__(self, window: Window, file: Path, seed: int) -> None:
        self._window = window
        self._clipboard = ""  # the browser's own would be shared with other episodes
        window.load(file)
        window.call("start", seed)

    def view_after(self, seconds: float) -> View:
        """Move the page's clock on, and look."""
        seen = self._window.call("observe", round(seconds * 1000))
        elements = [Element(**fields) for fields in seen["elements"]]
        return View(seen["instruction"], elements, seen["raw_reward"])

    def screenshot(self) -> PIL.Image.Image:
        encoded = self._window.send("Page.captureScreenshot", optimizeForSpeed=True)["data"]
        whole = PIL.Image.open(io.BytesIO(base64.b64decode(encoded)))
        return whole.convert("RGB").crop((0, 0, WIDTH, HEIGHT))

    def click(self, ref: int) -> None:
        spot = self._window.call("approach", ref)
        if spot is None:
            raise ValueError(f"no element on the page has the ref {ref}. Use a number in square brackets.")
        if spot != "chosen":
            self.click_at(*spot)

    def click_at(self, x: float, y: float) -> None:
        self._mouse("mouseMoved", x, y)
        self._mouse("mousePressed", x, y, button="left", buttons=1, clickCount=1)
        self._mouse("mouseReleased", x, y, button="left", clickCount=1)

    def drag(self, x: int, y: int, to_x: int, to_y: int) -> None:
        self._window.call("beginDrag", x, y, to_x, to_y)
        self._mouse("mouseMoved", x, y)
        self._mouse("mousePressed", x, y, button="left", buttons=1, clickCount=1)
        for step in range(1, _DRAG_STEPS + 1):
            share = step / _DRAG_STEPS
            self._mouse("mouseMoved", x + share * (to_x - x), y + share * (to_y - y), button="left", buttons=1)
        self._mouse("mouseReleased", to_x, to_y, button="left", clickCount=1)
        self._window.call("endDrag")

    def scroll(self, x: int, y: int, pixels: int) -> None:
        self._window.call("scroll", x, y, pixels)

    def fill(self, ref: int, text: str) -> None:
        _check_typable(text)
        self.click(ref)
        self.press("Control+a")
        if text:
            self.type_text(text)
        else:
            self.press("Backspace")

    def type_text(self, text: str) -> None:
        _check_typable(text)
        has_option = self._window.call("chooseByText", text)
        if has_option is False:
            raise ValueError("the drop-down list has no such option. Type the whole text of one.")
        if has_option:
            return
        moment = time.time()  # one for all the keys, since a date field starts again after a pause
        for character in text:
            if character == "\n":
                self.press("Enter")
            else:
                has_code = character.isascii() and (character.isalnum() or character == " ")
                code = ord(character.upper()) if has_code else 0
                self._key(character, code, text=character, timestamp=moment)

    def press(self, key: Key) -> None:
        if key == "Control+a":
            self._key("a", ord("A"), modifiers=_CONTROL, commands=["selectAll"])
        elif key == "Control+c":
            self._clipboard = self._window.call("selectedText")
        elif key == "Control+v":
            _check_typable(self._clipboard)
            self._window.send("Input.insertText", text=self._clipboard)
        else:
            self._key(key, _KEY_CODES[key], text="\r" if key == "Enter" else "")

    def _mouse(self, event: str, x: float, y: float, **details: object) -> None:
        self._window.send("Input.dispatchMouseEvent", type=event, x=x, y=y, **details)

    def _key(self, key: str, code: int, **details: object) -> None:
        self._window.send("Input.dispatchKeyEvent", type="keyDown", key=key, windowsVirtualKeyCode=code, **details)
        self._window.send("Input.dispatchKeyEvent", type="keyUp", key=key, windowsVirtualKeyCode=code)


def _check_typable(text: str) -> None:
    """Some pages write what was typed into their HTML, where "<" would begin a tag."""
    for character in text:
        if character == "<" or not (character.isprintable() or character in "\n\xa0"):
            raise ValueError(f"{character!r} cannot be typed. Leave it out.")
