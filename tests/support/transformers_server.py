"""`transformers serve` on loopback, offline and with its update check off."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx


@contextlib.contextmanager
def served(model, log, *options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = Path(sys.executable).with_name("transformers")
    command = [program, "serve", model, "--host", "127.0.0.1", "--port", str(port), "--dtype", "float32", *options]
    quiet = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | quiet) as p:
        try:
            for _ in range(600):
                assert p.poll() is None, log.read_text()
                with contextlib.suppress(httpx.RequestError):
                    httpx.get(f"http://127.0.0.1:{port}/health")
                    break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            p.kill()
