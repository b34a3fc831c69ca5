"""Results on the terminal: text is printed, and bytes go to a file."""

import itertools
import re
from pathlib import Path

import click

from aifei.cli.terminal import note, write, write_json
from aifei.mcp import AudioContent, EmbeddedResource, ImageContent, ResourceContents, ResourceLink, TextContent

output_option = click.option(
    "-o", "--output", type=click.Path(file_okay=False, path_type=Path), default=".", metavar="FOLDER",
    help="Where to save binary content.",
)  # fmt: skip


def show(block: object, folder: Path, name: str, end: str = "\n") -> None:
    """Write a block of content. Binary content is saved as a new file."""
    match block:
        case TextContent(text=text) | ResourceContents(text=str(text)):
            write(text, end)
        case ImageContent() | AudioContent():
            _save(block.data, block.mime_type, folder, name)
        case ResourceContents():
            _save(block.blob or b"", block.mime_type, folder, block.uri.rstrip("/").rpartition("/")[2])
        case EmbeddedResource():
            show(block.resource, folder, name)
        case ResourceLink():
            write(block.uri)
        case _:
            write_json(getattr(block, "fields", block))


def _save(data: bytes, mime_type: str | None, folder: Path, name: str) -> None:
    """Save bytes as a new file. The server chose the name, so it is made harmless."""
    import mimetypes

    stem = re.sub(r"\W+", "-", name.rpartition(".")[0] or name).strip("-")[:60] or "content"
    suffix = mimetypes.guess_extension((mime_type or "").partition(";")[0]) or ".bin"
    if not re.match(r"(image|audio|video|font)/|application/(pdf|zip|gzip)", mime_type or ""):
        suffix = ".bin"  # A file such as conftest.py could be run by accident.
    folder.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        path = folder / f"{stem}{f'-{number}' * (number > 1)}{suffix}"
        try:
            with path.open("xb") as file:
                file.write(data)
            return note(f"{path} ({mime_type or 'binary'}, {len(data):,} bytes)", "saved", "green")
        except FileExistsError:
            continue
