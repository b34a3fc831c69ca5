"""Asking the person: a line, a yes or no, and a server's form."""

import asyncio
import sys
from typing import Any

import click

from aifei.cli.arguments import branches, choices_of, convert, items_of, parameters_of, types_of
from aifei.cli.terminal import note, one_line, show_progress
from aifei.concurrency import threads
from aifei.functions import Validator
from aifei.mcp import ElicitRequest, ElicitResult

_EXAMPLES = {
    "date": "2027-01-31",
    "date-time": "2027-01-31T09:00:00Z",
    "email": "name@example.com",
    "uri": "https://example.com",
}

keyboard = asyncio.Lock()  # Calls run together, but a person answers one question at a time.
_reading: asyncio.Future[bytes] | None = None


def is_reading() -> bool:
    """Tell whether an interrupted question still waits for a line, which only `ask` can then get."""
    return _reading is not None


async def ask(question: str) -> str:
    """Show a question, and return the next line of input. Raises EOFError."""
    global _reading
    show_progress(None)
    click.echo(click.style(one_line(question), bold=True) + " " * bool(question), sys.stderr, nl=False)
    # A read cannot be called off, so one that was left waiting serves the next question. It is unbuffered, because
    # a thread that holds the buffer's lock would abort the interpreter's exit.
    _reading = _reading or threads.run(sys.stdin.buffer.raw.readline)  # type: ignore[union-attr]
    line, _reading = await asyncio.shield(_reading), None
    if question and not (line and sys.stdin.isatty()):
        click.echo(file=sys.stderr)
    if not line:
        raise EOFError
    return line.decode(errors="replace").rstrip("\r\n")


async def choose(question: str, *choices: str) -> str:
    """Ask until a choice is typed, by its name or first letter, and return it. An empty line picks the first."""
    hint = "/".join([choices[0].capitalize(), *choices[1:]])
    while True:
        answer = (await ask(f"{question} [{hint}]")).strip().lower()
        if chosen := next((choice for choice in choices if answer in ("", choice, choice[0])), None):
            return chosen


async def elicit(request: ElicitRequest) -> ElicitResult:
    """Put a server's question to the person, under that server's name."""
    async with keyboard:
        note(request.message, f"the server {request.server!r} asks" if request.server else "the server asks", "cyan")
        try:
            if request.url:
                note(request.url, "open this page", "cyan")
                return ElicitResult("accept" if await choose("Go on?", "no", "yes") == "yes" else "decline")
            fields, required = parameters_of(request.schema)
            answers = {name: await _fill(name, field, name in required) for name, field in fields.items()}
            if await choose("Send?", *(("yes", "no") if fields else ("no", "yes"))) == "no":
                return ElicitResult("decline")
            return ElicitResult("accept", {name: value for name, value in answers.items() if value is not None})
        except EOFError:
            note("the input ended before the answer was sent", "cancelled", "yellow")
            return ElicitResult("cancel")


async def _fill(name: str, field: dict[str, Any], required: bool) -> Any:
    import jsonschema_rs

    is_list = "array" in types_of(field)
    item = items_of(field) if is_list else field
    hints = ["/".join(map(str, choices_of(item) or types_of(item))).replace("boolean", "yes/no")]
    if example := _EXAMPLES.get(form := str(field.get("format"))):
        hints = [f"{form}, such as {example}"]
    hints += ["several, with commas"] * is_list
    hints += [f"default {field['default']}"] if "default" in field else ["optional"] * (not required)
    about = [str(field[key]) for key in ("title", "description") if field.get(key)]
    about = [line for line in about if line.lower() != name.replace("_", " ").lower()]  # pydantic makes such titles.
    about += [f"  {each['const']}: {each['title']}" for each in branches(item) if {"const", "title"} <= each.keys()]
    if about:
        note("\n".join(["", *about]))
    while True:
        text = await ask(f"{name} ({'; '.join(hints)}):")
        if not text and ("default" in field or not required):
            return field.get("default")
        try:
            value = [item.strip() for item in text.split(",") if item.strip()] if is_list else convert(text, field)
            Validator(field).check(value)
            if example and not jsonschema_rs.is_valid({"format": form}, value, validate_formats=True):
                raise ValueError(f"write it like {example}")
            return value
        except ValueError as error:
            note(str(error), "again", "yellow")
