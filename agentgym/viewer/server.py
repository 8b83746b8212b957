"""Serves the page and its data. It only reads, and a request can name no file but a run's picture, by its hash."""

import html
import json
import socketserver
import sys
import threading
from http.server import BaseHTTPRequestHandler
from typing import Any, Self
from urllib.parse import parse_qs, parse_qsl, quote, urlsplit

from agentgym.base.access import Access
from agentgym.base.errors import ConfigError
from agentgym.viewer.page import page, saved_page
from agentgym.viewer.runs import Run, Runs

_HTML = "text/html; charset=utf-8"
_JSON = "application/json"
_TEXT = "text/plain; charset=utf-8"
_RUN_ROUTES = ("/api/findings", "/api/search", "/api/metrics", "/api/episodes", "/api/tree", "/api/image")
_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "no-referrer",
}

_NOTEBOOK_BYTES = 5_000_000


class Viewer:
    """A running viewer. Open `url`, and `close` it or leave its `with` block when done."""

    def __init__(self, runs: Runs, access: Access, port: int) -> None:
        self._server = _Server(runs, access, port)
        self.url = f"{access.url(self._server.socket.getsockname()[1])}/"
        """The address of the page, with the token if there is one."""
        if access.token is not None:
            self.url += f"?token={quote(access.token, safe='')}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), name="agentgym-viewer", daemon=True).start()
        found = runs.all()
        if len(found) == 1:  # of several, the page chooses
            threading.Thread(target=found[0].read_ahead, name="agentgym-viewer", daemon=True).start()

    def close(self) -> None:
        """Stop serving, and free the port."""
        self._server.shutdown()
        self._server.server_close()

    def _repr_html_(self) -> str:
        """A notebook shows a saved copy, since its browser may be on another machine than this server."""
        copy = html.escape(saved_page(self._server.runs.all(), _NOTEBOOK_BYTES).html.decode())
        return f'<iframe sandbox="allow-scripts" width="100%" height="800" srcdoc="{copy}"></iframe>'

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, runs: Runs, access: Access, port: int) -> None:
        self.runs = runs
        self.access = access
        self.socket = access.listen(port)
        socketserver.BaseServer.__init__(self, self.socket.getsockname(), _Handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # a closed tab
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 60

    def do_GET(self) -> None:
        try:
            url = urlsplit(self.path)
        except ValueError:
            self._send(400, "The request's address is not a URL.")
            return
        query = dict(parse_qsl(url.query))
        headers = {name.lower(): value for name, value in self.headers.items()}
        if refusal := self.server.access.refusal(headers, query.get("token")):
            hint = " In a browser, open the whole address that the command printed." if refusal.status == 401 else ""
            self._send(refusal.status, refusal.message + hint)
            return
        try:
            self._answer(url.path, query)
        except ConfigError as error:
            self._send(422, str(error))

    def _answer(self, path: str, query: dict[str, str]) -> None:
        runs = self.server.runs
        if path == "/":
            self._send(200, page(), _HTML)
        elif path == "/saved.html":
            names = parse_qs(urlsplit(self.path).query).get("run")
            chosen = [run for run in runs.all() if not names or run.name in names]
            self._send(200, saved_page(chosen).html, _HTML)
        elif path == "/api/runs":
            self._send_json([run.about() for run in runs.all()])
        elif path in _RUN_ROUTES and (run := runs.named(query.get("run", ""))):
            self._answer_for_run(run, path, query)
        else:
            self._send(404, "There is no such page or run.")

    def _answer_for_run(self, run: Run, path: str, query: dict[str, str]) -> None:
        epoch = query.get("epoch", "")
        number = query.get("n", "0")
        if not (number.isascii() and number.isdigit() and len(number) < 18):
            self._send(400, "n must be a whole number.")
        elif path == "/api/metrics":
            self._send_json(run.metrics_since(epoch, int(number)))
        elif path == "/api/episodes":
            self._send_json(run.episodes_since(epoch, int(number)))
        elif path == "/api/search":
            self._send_json(run.search(epoch, int(number), query.get("phrase", "")))
        elif path == "/api/findings":
            self._send_json(run.findings())
        elif path == "/api/image":
            self._send_image(run, query.get("name", ""))
        elif (entry := run.entry(epoch, int(number))) and (tree := run.tree(entry)):
            self._send_json(tree)
        else:
            self._send(410, "The run has written this step again since it was listed.")

    def _send_image(self, run: Run, name: str) -> None:
        if image := run.image(name):
            self._send(200, image, f"image/{image.format}")
        else:
            self._send(404, "The run's images folder has no such picture.")

    def _send_json(self, value: Any) -> None:
        self._send(200, json.dumps(value, separators=(",", ":")), _JSON)

    def _send(self, status: int, body: str | bytes, kind: str = _TEXT) -> None:
        data = body.encode(errors="backslashreplace") if isinstance(body, str) else body
        self.send_response(status)
        for name, value in {"Content-Type": kind, "Content-Length": str(len(data)), **_HEADERS}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, format: str, *args: Any) -> None:
        """Silent: the page asks every few seconds, and an address may hold the token."""
