"""Which description holds for a package: the user's, else the package's own, else the one that is shipped."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path

from gpucells.analysis.libraries import installed
from gpucells.analysis.libraries.descriptions import Description, read
from gpucells.model import modules
from gpucells.model.errors import BadRequest

SHIPPED = {path.stem: path for path in Path(__file__).parent.glob("*.toml")}


@dataclass(frozen=True, slots=True)
class Choice:
    found: Description | None = None  # None with a problem is one that cannot be read
    problem: str = ""  # why the package counts as undescribed all the same

    @property
    def description(self) -> Description | None:
        return None if self.problem else self.found


@functools.cache
def shipped(package: str) -> Description:
    return read(SHIPPED[package])


def choose(package: str, users: Description | None, entry_point: str | None) -> Choice:
    """One that does not hold is not replaced by the next, which its author meant to overrule."""
    if users:
        return _for_release(users)
    if entry_point is not None:
        try:
            return _for_release(installed.description(package, entry_point))
        except BadRequest as error:
            return Choice(problem=f"the description of `{package}` is broken. {str(error).rstrip('.')}")
    if package not in SHIPPED:
        return Choice()
    choice = _for_release(shipped(package))
    where = installed.place(package) if choice.problem else None
    if where and modules.is_own_file(str(where)) and not installed.release(package, where):
        return Choice()  # the user's own module of that name, such as `datasets.py`
    return choice


def _for_release(description: Description) -> Choice:
    package, versions = description.package, description.versions
    if not versions or not (where := installed.place(package)):
        return Choice(description)
    release = installed.release(package, where)
    if release and versions.contains(release.base_version):  # so 5.0.0.dev0 is a 5, and no 4
        return Choice(description)
    bounds = ",".join(sorted(map(str, versions), reverse=True))
    actual = f"{release} is installed" if release else "the installed version cannot be told"
    return Choice(description, f"the description of `{package}` is for {bounds}, but {actual}")
