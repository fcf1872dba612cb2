"""Result files, which are replaced whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import uuid
from pathlib import Path

from gpucells.model.errors import BadRequest


def check_writable(path: Path) -> None:
    try:
        target = Path(os.path.realpath(path))
        if target.is_dir():
            raise BadRequest(f"cannot write {path}: it is a folder. Give the name of a file.")
        if path.exists() and not target.is_file():
            raise BadRequest(f"cannot write {path}: it is not a regular file.")
        if not target.parent.is_dir():
            raise BadRequest(f"cannot write {path}: there is no folder {target.parent}. Create it first.")
        if target.exists() and not os.access(target, os.W_OK):
            raise BadRequest(f"cannot write {path}: it is read-only.")
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise BadRequest(f"cannot write {path}: {error.strerror}.") from None


def replace(path: Path, text: str) -> None:
    target = Path(os.path.realpath(path))  # a link stays a link
    draft = target.with_name(f".gpucells-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            with contextlib.suppress(OSError):  # a new file, or a file system without modes
                shutil.copymode(target, draft)
            file.write(text.encode(errors="backslashreplace"))  # which is JSON's escape for a lone surrogate
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise BadRequest(f"cannot write {path}: {error.strerror}.") from None
    finally:
        draft.unlink(missing_ok=True)
