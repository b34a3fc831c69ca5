"""A folder as resources, and nothing outside it."""

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ...protocol import types
from ...protocol.errors import ToolError
from ...protocol.media import media_type

_NOT_THERE = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO}


class Folder:
    """The regular files under a folder, less hidden ones and links that lead out. Raises ValueError for no folder."""

    def __init__(self, folder: str | os.PathLike[str], uri: str, max_size: int) -> None:
        self._root, self._max_size = Path(os.path.realpath(os.path.expanduser(folder))), max_size
        if not self._root.is_dir():
            raise ValueError(f"{folder} is not a folder")
        if ":" not in uri or "{" in uri:
            raise ValueError(f'uri must be the start of a URI, such as "manual://", not {uri!r}')
        self._base = uri if uri.endswith(("/", ":")) else uri + "/"

    def resources(self) -> Iterator[tuple[str, Callable[..., Any], dict[str, Any]]]:
        """Yield the URI, reader and options of a template for any file, and then of each file that is there now."""
        yield (
            self._base + "{+path}",
            self.read,
            {"name": self._root.name or "files", "description": "A file, by its path."},
        )
        for folder, folders, names in os.walk(self._root):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for name in sorted(names):
                path = Path(folder, name).relative_to(self._root).as_posix()
                if (real := self._inside(path)) and os.path.isfile(self._root / real):
                    options = {"name": path, "description": "", "mime_type": media_type(path)}
                    yield self._uri(path), functools.partial(self.read, path=path), options

    def _uri(self, path: str) -> str:
        return self._base + quote(os.fsencode(path))

    def _inside(self, path: str) -> Path | None:
        """Return where a path really leads, relative to the folder, or None if that is not to be served."""
        if "" in path.split("/"):  # Each file has one spelling, so that `visible` can hide it by its URI.
            return None
        real = Path(os.path.realpath(self._root / path))
        if self._root not in real.parents:
            return None
        relative = real.relative_to(self._root)
        return None if any(part.startswith(".") for part in (*relative.parts, *path.split("/"))) else relative

    def _open(self, relative: Path) -> int:
        """Open a file without following links, so that one which was made after the check cannot lead out."""
        if os.open not in os.supports_dir_fd:
            return os.open(self._root / relative, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        with contextlib.ExitStack() as opened:
            descriptor = os.open(self._root, os.O_RDONLY)
            for part in relative.parts:
                opened.callback(os.close, descriptor)
                descriptor = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor)
            return descriptor

    def read(self, path: str) -> types.ResourceContents | None:
        """Return a file as it is now, or None if it is not served. Raises `ToolError` if it is too large."""
        if len(path) > 4096 or not (relative := self._inside(path)):
            return None
        try:
            descriptor = self._open(relative)
        except OSError as error:
            if error.errno in _NOT_THERE:
                return None
            raise
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                return None
            with open(descriptor, "rb", closefd=False) as file:
                data = file.read(self._max_size + 1)
        finally:
            os.close(descriptor)
        if len(data) > self._max_size:
            raise ToolError(f"{path} is larger than the {self._max_size} bytes that are served (max_size).")
        return types.ResourceContents.from_bytes(self._uri(path), data, media_type(path))
