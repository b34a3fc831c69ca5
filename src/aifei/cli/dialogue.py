"""A conversation at the terminal: showing its turns, asking before tools run, and keeping it in a file."""

import contextlib
import sys
from collections.abc import AsyncGenerator, Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from aifei import concurrency
from aifei.ai import (
    Agent,
    AgentError,
    Conversation,
    FunctionTool,
    ModelError,
    Prompt,
    ToolCall,
    ToolProgress,
    ToolResult,
)
from aifei.ai.events import Event
from aifei.ai.messages import CalledTool
from aifei.cli import questions
from aifei.cli.terminal import Failure, Misuse, Unreachable, note, one_line, show_progress, write, write_line
from aifei.functions import to_json
from aifei.storage import write_atomically


@contextlib.contextmanager
def reserved(file: Path | None) -> Iterator[None]:
    """Keep other chats from a conversation's file, since each would overwrite the other's turns."""
    with contextlib.ExitStack() as stack:
        try:
            if file:
                stack.enter_context(filelock.FileLock(file.with_name(f".{file.name}.lock"), blocking=False))
        except filelock.Timeout:
            raise Misuse(f"{file} is in use by another chat") from None
        yield


class Dialogue:
    """One person's conversation with an agent. With a `file` it is loaded from there, and saved at each step.

    With `ask_first` the person is asked about each call that the agent's own `approve` allows.

    Raises Misuse if the file holds something else.
    """

    def __init__(self, agent: Agent, attrs: Mapping[str, Any], file: Path | None, ask_first: bool) -> None:
        self._agent, self._attrs, self._file = agent, attrs, file
        self._always: set[tuple[str | None, str]] = set()
        self._must_ask = False  # The agent's own rule wants a person to decide on the call that was just shown.
        self._own_approve = agent.approve
        if ask_first:
            agent.approve = self._approve
        try:
            saved = file.read_text("utf-8-sig") if file and file.exists() else ""
            self.conversation = Conversation.from_json(saved) if saved.strip() else Conversation()
        except ValueError as error:
            raise Misuse(f"{file}: {error}") from None

    def recall(self) -> None:
        """Say where a saved conversation had stopped."""
        if said := [each for each in self.conversation.messages if each.role in ("user", "assistant") and each.text]:
            note(f"{len(self.conversation.messages)} messages, which end with:", "continuing", "cyan")
            for message in said[-2:]:
                note(_summary(message.text), message.role)
        if pending := self.conversation.pending:
            names = ", ".join(call.name for call in pending)
            note(f"{names}. Press Enter to decide, or ask something else.", "waiting for approval", "yellow")

    def clear(self) -> None:
        """Start a new conversation."""
        self.conversation = Conversation()
        self._save()
        note("The conversation is cleared.")

    async def show_tools(self) -> None:
        """List the tools that this user has now, and the talents that may bring more."""
        tools = list(self._agent.tools)
        for provider in self._agent.providers:
            try:
                tools += await provider.tools(Prompt(attrs=self._attrs))
            except Exception as error:  # A turn would go on without it too.
                note(str(error), f"{getattr(provider, 'name', 'a server')} failed", "yellow")
        rows = [(_label(tool, tool.name), tool.description) for tool in tools]
        rows += [(f"{talent.name} (talent)", talent.description) for talent in self._agent.talents]
        for name, description in rows:
            write_line((one_line(name), "bold cyan"), (f"  {_summary(description)}".rstrip(), "dim"), hang=2)
        if not rows:
            note("The agent has no tools.")

    async def turn(self, text: str | None) -> None:
        """Show the answer to `text`, or for None go on with the calls that wait. Raises Failure or Unreachable."""
        try:
            if text is not None:
                await self._show(self._agent.stream(text, conversation=self.conversation, attrs=self._attrs), ())
            while decisions := {call.id: True for call in self.conversation.pending}:  # `_approve` has the last word.
                await self._show(self._agent.resume_stream(self.conversation, decisions, attrs=self._attrs), decisions)
        except (ModelError, AgentError) as error:
            raise (Unreachable if isinstance(error, ModelError) else Failure)(str(error)) from None
        finally:
            self._save()

    async def _show(self, stream: AsyncGenerator[Event, None], waiting: Container[str]) -> None:
        last = "\n"
        try:
            async with contextlib.aclosing(stream) as events:
                async for event in events:
                    if isinstance(event, str):
                        write(event, end="")
                        last = event or last
                    elif not last.endswith("\n"):
                        write(last := "\n")
                    if isinstance(event, ToolCall):  # It is shown whole, since the person is about to vouch for it.
                        note(to_json(event.arguments).decode(), _label(event.tool, event.name), "cyan")
                        self._must_ask = event.id in waiting
                    elif isinstance(event, ToolProgress):
                        show_progress(event.done, event.total, event.message)
                    elif isinstance(event, ToolResult):
                        summary = _summary(event.text) or f"{len(event.content)} parts"
                        note(f"  {summary}", colour="red" if event.is_error else None)
                    if isinstance(event, ToolCall | ToolResult):
                        self._save()
        finally:
            if not last.endswith("\n"):
                write("\n")

    def _save(self) -> None:
        if self._file:
            write_atomically(self._file, self.conversation.to_json().encode(), keep_mode=True)

    async def _approve(self, tool: FunctionTool, arguments: dict[str, Any]) -> bool:
        if self._own_approve and await concurrency.call(self._own_approve, tool, arguments) is not True:
            return False
        if not self._must_ask and (tool.read_only or (tool.source, tool.name) in self._always):
            return True
        if not sys.stdin.isatty():
            note("there is no terminal to ask on; pass --yes to run tools anyway", "declined", "yellow")
            return False
        try:
            answer = await questions.choose("Run it?", "no", "yes", *(() if self._must_ask else ("always",)))
        except EOFError:
            return False
        if answer == "always":
            self._always.add((tool.source, tool.name))
        return answer != "no"


def _label(tool: CalledTool | None, name: str) -> str:
    return f"{tool.source}/{tool.name}" if tool and tool.source else name


def _summary(text: str) -> str:
    line = one_line(text[:1000])
    return f"{line[:200]}{'…' * (len(line) > 200)}"
