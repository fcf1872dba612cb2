"""Reads notebooks as people save them."""

from __future__ import annotations

import json
import re
import uuid
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode

from gpucells.model.errors import BadRequest

_LARGEST = 1 << 30  # bytes
_BEFORE_THE_BRACE = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"  # blanks and byte-order marks, in any Unicode encoding
_DESCRIBING_THE_KERNEL = "kernelspec", "language_info"
_CELL_ID = re.compile(r"[a-zA-Z0-9_-]{1,64}")


def read(path: Path) -> NotebookNode:
    """The notebook in the current format, without the outputs of earlier runs."""
    document = _json(path)
    version = document.get("nbformat")
    if not isinstance(version, int):
        raise BadRequest(f"{path} is not a notebook: it is JSON, but has no nbformat version.")
    if version not in nbformat.versions:
        raise BadRequest(f"{path} is in notebook format {version}, which the installed nbformat cannot read.")
    try:
        notebook = _current(document, version)
    except (AttributeError, LookupError, TypeError, ValueError, nbformat.ValidationError):
        raise BadRequest(f"{path} is damaged: its cells or metadata are not those of a notebook.") from None
    require_python(notebook, str(path))
    return notebook


def require_python(notebook: NotebookNode, name: str) -> None:
    kernel, info = (notebook.metadata.get(key) or {} for key in _DESCRIBING_THE_KERNEL)
    language = str(
        kernel.get("language") or info.get("name") or notebook.metadata.get("language") or "python"
    )
    if "python" not in language.lower():
        raise BadRequest(f"{name} is written in {language}, and gpucells runs only Python notebooks.")


def tags(cell: NotebookNode) -> list[str]:
    return list(cell.metadata.get("tags") or ())


def _json(path: Path) -> dict[str, Any]:
    try:
        if path.is_dir():
            raise BadRequest(f"{path} is a folder. Give the path of one .ipynb file.")
        with path.open("rb") as file:
            head = file.read(4096)
            if not head.lstrip(_BEFORE_THE_BRACE).startswith(b"{"):
                why = "it is not in the JSON format of .ipynb files" if head else "it is empty"
                raise BadRequest(f"{path} is not a notebook: {why}.")
            if path.stat().st_size > _LARGEST:
                raise BadRequest(f"{path} is over 1 GiB. If it is a notebook, clear its outputs first.")
            return dict(json.loads(head + file.read()))
    except OSError as error:
        raise BadRequest(f"cannot read {path}: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        raise BadRequest(
            f"{path} is not a notebook, or is damaged: its JSON breaks at line {error.lineno}, "
            f"column {error.colno} ({error.msg})."
        ) from None
    except UnicodeDecodeError:
        raise BadRequest(f"{path} is not UTF-8 text. If it is a notebook, save it as UTF-8.") from None
    except RecursionError:
        raise BadRequest(f"{path} is not a notebook: its JSON is nested too deeply.") from None


def _current(document: dict[str, Any], version: int) -> NotebookNode:
    """Not `nbformat.read`, which logs pages about flaws that do not matter here."""
    if version == 4:
        document.setdefault("metadata", {})
        for cell in document["cells"]:
            cell.setdefault("metadata", {})
            if cell["cell_type"] == "code":
                cell.update(outputs=[], execution_count=None)
    notebook: NotebookNode = nbformat.convert(nbformat.versions[version].to_notebook_json(document), 4)
    notebook.nbformat_minor = nbformat.v4.nbformat_minor
    notebook.metadata.pop("widgets", None)
    if not all(isinstance(notebook.metadata.get(key) or {}, dict) for key in _DESCRIBING_THE_KERNEL):
        raise TypeError
    taken = set()
    for cell in notebook.cells:
        if not isinstance(cell.source, str) or not all(isinstance(tag, str) for tag in tags(cell)):
            raise TypeError
        if not isinstance(given := cell.get("id"), str) or not _CELL_ID.fullmatch(given) or given in taken:
            cell.id = uuid.uuid4().hex[:8]
        taken.add(cell.id)
        if cell.cell_type == "code":
            cell.update(outputs=[], execution_count=None)
            cell.metadata.pop("execution", None)  # the times of an earlier run
    return notebook
