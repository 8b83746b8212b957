"""verifiers' `null` harness without its process. The original installs packages, and starts Python for every turn."""

import argparse
import contextlib
import functools
import sys
import types

import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.null import NullHarness
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE

from agentgym.base.errors import describe
from agentgym.interop.verifiers.interception import http_client, model_client

__all__ = ["ChatHarness"]

ID = "agentgym_chat_harness"
sys.modules[ID] = sys.modules[__name__]  # verifiers finds a harness by the name of a top-level module


class ChatHarness(NullHarness):
    """Calls the loop of the original's program, so that tools and their errors read the same to the model."""

    async def setup(self, runtime: vf.Runtime) -> None:
        """There is nothing to install."""

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
        tool_interception_url: str | None = None,
    ) -> vf.ProgramResult:
        program = _program()
        servers = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
        flags = argparse.Namespace(
            api_key=secret, tool_interception_url=tool_interception_url, bash=False, edit=False, search=False
        )
        try:
            async with (
                model_client(endpoint, secret) as client,
                http_client() as gate,
                contextlib.AsyncExitStack() as connections,
            ):
                tools, routes, connected = await program.connect_mcp({"mcpServers": servers}, connections)
                model = program.Compactor(client, ctx.model, tools, enabled=False, threshold=None)
                await program.run_chat_loop(flags, model, self._conversation(data), routes, connected, gate)
        except (Exception, SystemExit) as error:  # this is also how a run ends that verifiers has stopped
            return vf.ProgramResult(1, "", describe(error.__cause__ or error))
        return vf.ProgramResult(0, "", "")

    def _conversation(self, data: vf.TaskData) -> list[dict[str, object]]:
        system, prompt = self.resolve_prompt(data)
        messages = [vf.SystemMessage(content=system)] if system else []
        messages += [vf.UserMessage(content=prompt)] if isinstance(prompt, str) else prompt or []
        return list(map(message_to_wire, messages))


@functools.cache
def _program() -> types.ModuleType:
    """Its modules refer to each other's names without importing them, and so work only as this one text."""
    program = types.ModuleType("verifiers_chat_program")
    exec(compile(CHAT_PROGRAM_SOURCE, "<verifiers' chat program>", "exec"), vars(program))
    return program
