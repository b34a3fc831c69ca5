"""Writing a file so that a crash leaves the old one or the new one."""

import os
import shutil
import tempfile
from pathlib import Path


def write_atomically(file: Path, data: bytes, *, keep_mode: bool = False) -> None:
    """Replace or create a file. Raises OSError, and then the old file is unchanged.

    Only its owner can read the new file, unless `keep_mode` gives it the old one's permissions.
    """
    descriptor, draft = tempfile.mkstemp(dir=file.parent, prefix=file.name, suffix=".tmp")
    try:
        with open(descriptor, "wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(descriptor)
        if keep_mode and file.exists():
            shutil.copymode(file, draft)
        os.replace(draft, file)
    finally:
        Path(draft).unlink(missing_ok=True)
