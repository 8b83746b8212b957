"""OpenEnv's routes over a set of sessions."""

import asyncio
import base64
import contextlib
import hashlib
import json
import math
from collections.abc import AsyncIterator, Awaitable
from typing import Any, Literal

from fastapi import FastAPI, HTTPException, Request, Response, WebSocket, WebSocketDisconnect
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel

from agentgym.core.tasks import Tasks, task_images
from agentgym.gym.env import Env, tasks_of
from agentgym.gym.wrappers import innermost
from agentgym.interop.openenv import wire
from agentgym.interop.openenv.sessions import ServedSession, ServedSessions, list_tools
from agentgym.interop.openenv.wire import Json, Refused

_MAX_UNANSWERED = 16
_STATUS = {"INVALID_JSON": 400, "VALIDATION_ERROR": 422, "CAPACITY_REACHED": 503}


def make_app(sessions: ServedSessions, sample: Env, content_digest: str) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await sessions.close()

    # The version is the protocol's. The pages of documentation are off because they load scripts from elsewhere.
    app = FastAPI(title=sessions.name, version="1.0.0", lifespan=lifespan, docs_url=None, redoc_url=None)

    @app.exception_handler(Refused)
    async def refused(request: Request, error: Refused) -> Response:
        return _json({"detail": str(error)}, _STATUS.get(error.code, 400 if error.kind else 500))

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        """FastAPI's own reply quotes the input, and fails on one that JSON cannot hold, such as NaN."""
        problems = [{key: problem[key] for key in ("type", "loc", "msg")} for problem in error.errors()]
        return _json({"detail": problems}, 422)

    _add_descriptions(app, sessions, sample, content_digest)
    _add_episodes(app, sessions)
    _add_tasks(app, sessions.name, tasks_of(sample))
    return app


def _json(value: object, status: int = 200) -> Response:
    return Response(wire.dumps(value), status, media_type="application/json")


def _parse(text: str | bytes) -> Json:
    try:
        message = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise Refused(f"Invalid JSON: {error}", "INVALID_JSON") from None
    if not isinstance(message, dict):
        raise Refused("A message is a JSON object.", "VALIDATION_ERROR")
    return message


def _add_descriptions(app: FastAPI, sessions: ServedSessions, sample: Env, content_digest: str) -> None:
    tasks = wire.dumps([(task.id, task.split) for task in tasks_of(sample)]).encode()
    about = {"format": wire.FORMAT, "tasks_digest": hashlib.sha256(tasks).hexdigest(), **wire.write_setting(sample)}
    about["content_digest"] = content_digest  # `tasks_digest` is of the ids and splits alone
    about["shows_images"] = sample.shows_images or any(map(task_images, tasks_of(sample)))
    description = (type(innermost(sample)).__doc__ or "An agentgym environment.").strip().splitlines()[0]

    @app.get("/health")
    async def health() -> Json:
        return {"status": "healthy"}

    @app.get("/metadata")
    async def metadata() -> Json:
        return {"name": sessions.name, "description": description}

    @app.get("/schema")
    async def schema() -> Json:
        forms: dict[str, type[BaseModel]] = {"action": wire.Turn, "observation": wire.Observation, "state": wire.State}
        return {name: form.model_json_schema() for name, form in forms.items()}

    @app.get("/agentgym")
    async def extension() -> Response:
        return _json(about | {"sessions": len(sessions), "max_sessions": sessions.limit})

    @app.get("/agentgym/tasks")
    async def task_ids() -> Response:
        return Response(tasks, media_type="application/json")


def _add_episodes(app: FastAPI, sessions: ServedSessions) -> None:
    @app.websocket("/ws")
    async def episode(socket: WebSocket, session_id: str | None = None) -> None:
        await socket.accept()
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):  # the second is a send after the client has gone
            try:
                async with sessions.attached(session_id) as session:
                    await _converse(socket, sessions, session)
            except Refused as error:
                await socket.send_text(wire.dumps(error.as_message()))
            await socket.close()

    async def once(request: Request, *messages: tuple[str, object]) -> Response:
        """As in OpenEnv, a plain request gets an environment of its own, which ends with it."""

        async def play() -> Response:
            async with sessions.attached() as session:
                for kind, data in messages:
                    reply = await session.answer(kind, data)
                return _json(reply["data"])

        return await _unless_gone(play(), request.receive()) or Response(status_code=499)

    @app.post("/reset")
    async def reset(request: Request) -> Response:
        return await once(request, ("reset", _parse(await request.body())))

    @app.post("/step")
    async def step(request: Request) -> Response:
        body = _parse(await request.body())
        if "action" not in body or "seed" not in body:
            raise Refused('This plays one first turn: send "action" and "seed". For more, use /ws.', "VALIDATION_ERROR")
        start = {key: value for key, value in body.items() if key not in ("action", "timeout_s", "request_id")}
        return await once(request, ("reset", start), ("step", body["action"]))

    @app.get("/state")
    async def state() -> wire.State:
        return wire.State()

    @app.post("/mcp")
    async def tools(request: Request) -> Response:
        try:
            call = _parse(await request.body())
        except Refused as error:
            return _json({"jsonrpc": "2.0", "id": None, "error": {"code": -32700, "message": str(error)}})
        return _json(await _unless_gone(_json_rpc(sessions, None, call), request.receive()))


async def _unless_gone(work: Awaitable[Any], gone: Awaitable[object]) -> Any:
    """The work's result, or None if its client goes first, even in the middle of a step."""
    tasks = [asyncio.ensure_future(work), asyncio.ensure_future(gone)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=1)
    results = [task.result() if task.done() and not task.cancelled() else None for task in tasks]
    return results[0]


async def _converse(socket: WebSocket, sessions: ServedSessions, session: ServedSession) -> None:
    inbox: asyncio.Queue[str | bytes] = asyncio.Queue()

    async def listen() -> None:
        while (event := await socket.receive())["type"] != "websocket.disconnect":
            if inbox.qsize() >= _MAX_UNANSWERED:
                raise Refused(f"Over {_MAX_UNANSWERED} messages wait. Read each reply first.", "SESSION_ERROR")
            inbox.put_nowait(event.get("text") or event.get("bytes") or "")

    async def answer() -> None:
        while True:
            try:
                message = _parse(await inbox.get())
                kind = message.get("type")
                data = message.get("data", {})
                if kind == "close":
                    return
                if kind == "mcp":
                    reply = {"type": "mcp", "data": await _json_rpc(sessions, session, data)}
                else:
                    reply = await session.answer(kind, data)
            except Refused as error:
                reply = error.as_message()
            await socket.send_text(wire.dumps(reply))

    await _unless_gone(answer(), listen())


async def _json_rpc(sessions: ServedSessions, session: ServedSession | None, call: object) -> Json:
    """The calls of OpenEnv's `MCPToolClient`. They are not the whole of MCP."""
    call_id = call.get("id") if isinstance(call, dict) else None
    if not _is_call_id(call_id):
        return {"jsonrpc": "2.0", "id": None, "error": {"code": -32600, "message": '"id" is text or a finite number.'}}
    reply = {"jsonrpc": "2.0", "id": call_id}
    if not (isinstance(call, dict) and "method" in call and isinstance(call.get("params", {}), dict)):
        return reply | {"error": {"code": -32600, "message": 'Send an object with "method" and "params".'}}
    params = call.get("params", {})
    session = session or sessions.find(params.get("session_id"))
    try:
        match call["method"]:
            case "openenv/session/create":
                result: Json = {"session_id": (session or sessions.open()).id}
            case "openenv/session/close":
                if session is not None and not session.attached:
                    await sessions.free(session)
                result = {"closed": session is None or not session.attached}
            case "tools/list":
                tools = session.env.tools if session and session.env else sessions.tools
                result = {"tools": list_tools(tools, "inputSchema")}
            case "tools/call":
                result = await _call_tool(session, params)
            case method:
                return reply | {"error": {"code": -32601, "message": f"Method not found: {method!s:.40}"}}
    except Refused as error:
        return reply | {"error": {"code": -32000, "message": str(error)}}
    return reply | {"result": result}


def _is_call_id(value: object) -> bool:
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, str | int | None)


async def _call_tool(session: ServedSession | None, params: Json) -> Json:
    if session is None:
        raise Refused("A call needs the session_id of an episode that has been reset.")
    action = {"type": "call_tool", "tool_name": params.get("name"), "arguments": params.get("arguments", {})}
    reply = await session.answer("step", action)
    step = reply["data"]
    text = step["observation"]["text"]
    pictures = [
        {"type": "image", "data": base64.b64encode(image).decode(), "mimeType": f"image/{image.format}"}
        for image in step["observation"].get("images", ())
    ]
    return {
        "content": [{"type": "text", "text": text}, *pictures],
        "data": text,
        "is_error": step["observation"]["error"] is not None,
        "reward": step["reward"],
        "done": step["done"],
        "metadata": step["metadata"],
    }


class _Selection(BaseModel):
    split: Literal["train", "heldout"]
    index: int = 0
    start: int | None = None
    stop: int | None = None


def _add_tasks(app: FastAPI, name: str, tasks: Tasks) -> None:
    """A task is given as its id alone, which `reset` takes as `task`."""

    @app.get("/list_environments")
    async def environments() -> list[str]:
        return [name]

    @app.get(f"/{name}/splits")
    async def splits() -> list[Json]:
        return [{"name": "train", "type": "train"}, {"name": "heldout", "type": "test"}]

    @app.post(f"/{name}/num_tasks")
    async def count(chosen: _Selection) -> Json:
        return {"num_tasks": len(tasks.split(chosen.split))}

    @app.post(f"/{name}/tasks")
    @app.post(f"/{name}/task_range")
    async def several(chosen: _Selection) -> Response:
        some = tasks.split(chosen.split)[chosen.start : chosen.stop]
        return _json({"tasks": [{"task": task.id} for task in some], "env_name": name})

    @app.post(f"/{name}/task")
    async def one(chosen: _Selection) -> Response:
        split = tasks.split(chosen.split)
        if not 0 <= chosen.index < len(split):
            raise HTTPException(400, f"The index must be below {len(split)}.")
        return _json({"task": {"task": split[chosen.index].id}})
