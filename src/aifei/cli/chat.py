"""`aifei chat`."""

import asyncio
import contextlib
import re
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from aifei.app import App
from aifei.app.registry import default_file
from aifei.cli import questions, report
from aifei.cli.init import VENDOR_KEYS
from aifei.cli.session import client_options, run, verbose_option
from aifei.cli.targets import Target, blaming, is_python, load_server, resolve
from aifei.cli.terminal import Misuse, note
from aifei.concurrency import new_loop
from aifei.spelling import suggest

if TYPE_CHECKING:
    from aifei.ai import Agent, ChatModel
    from aifei.cli.dialogue import Dialogue

_HELP = {
    "/help": "Show these commands.",
    "/tools": "Show the agent's tools.",
    "/clear": "Forget the conversation, also in its file.",
    "/exit": "Quit, as Ctrl-D does. Ctrl-C only stops an answer.",
}


@click.command()
@click.argument("agent", required=False, metavar="[AGENT | server.py]")
@click.option("-m", "--message", help="Ask this one question, and exit.")
@click.option("-c", "--config", metavar="FILE", help="In place of ./app.yml.")
@click.option(
    "--conversation",
    "file",
    type=click.Path(dir_okay=False, resolve_path=True, path_type=Path),
    help="Keep the conversation in this file, and continue the one that is in it.",
)
@click.option("--model", metavar="VENDOR:NAME", help="For server.py: a model such as ollama:qwen3, and no app.yml.")
@click.option("--user", metavar="NAME", help="Act as one of the configuration's named users.")
@click.option("-y", "--yes", is_flag=True, help="Run every tool without asking.")
@verbose_option
def chat(
    agent: str | None,
    message: str | None,
    config: str | None,
    file: Path | None,
    model: str | None,
    user: str | None,
    yes: bool,
    verbose: bool,
) -> None:
    """Chat with an agent.

    You are asked before each tool runs, unless it is marked read-only and its server has trustHints. In a file with
    no agents, you chat with the default model, which gets the tools of every server. With server.py, it gets that
    server's tools. Ctrl-C stops an answer, and Ctrl-D ends the chat. Type /help for the chat's commands.
    """
    from aifei.cli.dialogue import Dialogue, reserved

    code, is_live, opened = 0, sys.stdin.isatty(), contextlib.AsyncExitStack()
    attrs: dict[str, Any] = {}

    async def open_partner() -> "Agent":
        if agent and is_python(agent):
            return await _with_server(resolve(agent, user=user), await _model(model, config, opened), verbose, opened)
        if model:
            raise Misuse("--model is for a Python server; an agent's model is named in app.yml")
        app = App.load(config, client_options=client_options(verbose))
        opened.push_async_callback(app.close)
        attrs.update({"user": resolve(str(app.files[0]), user=user).user} if user else {})
        return _agent_of(app, agent)

    with reserved(file), asyncio.Runner(loop_factory=new_loop) as runner, contextlib.suppress(EOFError):
        try:
            dialogue = Dialogue(run(open_partner(), runner), attrs, file, ask_first=not yes)
            if message is not None:
                return run(dialogue.turn(message), runner)
            if is_live:
                note("/help lists commands, Ctrl-C stops an answer, and Ctrl-D quits.")
            dialogue.recall()
            while True:
                can_edit = is_live and not questions.is_reading()
                line = _read_line() if can_edit else run(questions.ask(">" * is_live), runner)
                try:
                    _obey(line, dialogue, runner)
                except click.ClickException as error:  # The conversation is still good.
                    code = report(error)
                except KeyboardInterrupt:
                    if not is_live:
                        raise
                    run(asyncio.sleep(0.05), runner)  # The loop rests at the prompt, so tell the servers now.
                    note("\nStopped.")
        finally:
            run(opened.aclose(), runner)
    sys.exit(0 if is_live else code)


def _agent_of(app: App, name: str | None) -> "Agent":
    from aifei.ai import Agent

    if name or app.agent_names:
        return app.agent(name)
    return Agent(app.model(), tools=[app.provider(each) for each in app.provider_names])


async def _model(spelled: str | None, config: str | None, opened: contextlib.AsyncExitStack) -> "ChatModel":
    """Return the model that `--model` names, or else the configuration's default one."""
    from aifei.ai import ChatModel

    if not spelled:
        if not (config or default_file().exists()):
            raise Misuse("there is no app.yml to take a model from; name one, as in --model ollama:qwen3")
        opened.push_async_callback((app := App.load(config)).close)
        return app.model()
    vendor, _, name = spelled.partition(":")
    if vendor not in VENDOR_KEYS or not name:
        raise Misuse(f"write --model as VENDOR:NAME, where VENDOR is one of {', '.join(VENDOR_KEYS)}")
    return await opened.enter_async_context(ChatModel(name, provider=vendor))


async def _with_server(target: Target, model: "ChatModel", verbose: bool, opened: contextlib.AsyncExitStack) -> "Agent":
    """Return an agent with a Python server's tools. The server is the user's own, so its hints are believed."""
    from aifei.ai import Agent
    from aifei.bridge import Provider
    from aifei.mcp import Client

    server = await load_server(target)
    with blaming(target):  # Its lifespan runs here.
        await opened.enter_async_context(server)
    options = client_options(verbose)
    options.pop("on_stderr", None)
    client = await opened.enter_async_context(Client.local(server, trust_hints=True, **options))
    return Agent(model, tools=[Provider(client)])


def _obey(line: str, dialogue: "Dialogue", runner: asyncio.Runner) -> None:
    """Carry out a command, or take a turn. Raises EOFError for /exit."""
    match line.strip():
        case "/exit":
            raise EOFError
        case "/help":
            note("\n".join(f"{name:<8}{words}" for name, words in _HELP.items()))
        case "/tools":
            run(dialogue.show_tools(), runner)
        case "/clear":
            dialogue.clear()
        case word if re.fullmatch(r"/\w+", word):
            raise Misuse(f"no command is named {word}; {suggest(word, _HELP)}")
        case text if text or dialogue.conversation.pending:
            run(dialogue.turn(line if text else None), runner)


def _read_line() -> str:
    with contextlib.suppress(ImportError):  # Windows' console edits lines by itself.
        import readline  # noqa: F401

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # No loop is running to hear it.
    try:
        return input("> ")
    except (EOFError, KeyboardInterrupt):
        click.echo(file=sys.stderr)
        raise
