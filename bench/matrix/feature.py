"""What all features of the matrix have in common."""

import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path

from bench.work import Failed

IN_FLIGHT = 8


@dataclass
class Feature:
    """One feature at one size. The driver and the measured process each make it from the same fields."""

    size: int
    folder: str  # It is this cell's own, and holds its `files`.
    port: int  # The measured server listens here, if there is one.
    backend: str  # The URLs of `servers/backend.py`, `servers/floor.py` and `servers/script.py`.
    upstream: str
    model: str
    child: list  # The command of a bare stdio server that has `size` tools.

    title = ""  # It ends with the thing that grows.
    small = 0
    interfaces = ()
    in_flight = IN_FLIGHT  # For the interfaces that allow several at once.
    users = 0  # They take turns at calling. A server with none has no `authorize`.
    record = None  # A file that the feature writes, and a text that has to appear in it.

    def files(self):
        """Return the files to write first, by name. Anything but bytes or text is written as JSON."""
        return {}

    def path(self, name):
        return os.path.join(self.folder, name)

    def write(self, name, content):
        if not isinstance(content, bytes | str):
            content = json.dumps(content, indent=1)
        (path := Path(self.path(name))).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)

    def as_yaml(self, config):
        import yaml

        return yaml.safe_dump({"ai": config})

    def chat_model(self, **options):
        from aifei.ai import ChatModel

        return ChatModel("scripted", **{"api_url": self.model, "api_key": "none"} | options)

    @functools.cached_property
    def shared_model(self):
        return self.chat_model()


def expect(found, expected):
    if found != expected:
        raise Failed(f"wrong result: {str(found)[:200]} in place of {str(expected)[:200]}")


def script(*steps):
    """Return the prompt that has the scripted model take these steps. Each is a list of calls."""
    return json.dumps(steps)
