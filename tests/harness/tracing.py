"""Traces cells in this process, with no kernel, and says whether two of them would be ordered."""

import ast
import itertools
import linecache
import sys
import textwrap
from types import ModuleType

from gpucells.analysis.interpreter import tracer
from gpucells.analysis.interpreter.world import Notebook, World
from gpucells.analysis.objects.inspector import LiveInspector
from gpucells.model.claims import data_conflicts
from gpucells.model.spec import Hints

_numbers = itertools.count()


class Tracing:
    def __init__(self, monkeypatch, folder):
        module = ModuleType("traced_notebook")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        monkeypatch.chdir(folder)
        monkeypatch.syspath_prepend(folder)
        self.folder = folder
        self.namespace = vars(module)
        self.notebook = Notebook(self.namespace, LiveInspector(self.namespace), str)

    def close(self):
        for name, module in list(sys.modules.items()):
            members = object.__getattribute__(module, "__dict__") if isinstance(module, ModuleType) else {}
            if (
                str(self.folder)
                in f"{members.get('__file__')}{members.get('__spec__') if 'mine' in name else ''}"
            ):
                del sys.modules[name]

    def write(self, path, source):
        file = self.folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(source))
        sys.path_importer_cache.clear()

    def install(self, monkeypatch, path, source):
        """As a package of someone else's, which has no description."""
        self.write(f"site-packages/{path}", source)
        monkeypatch.syspath_prepend(self.folder / "site-packages")

    def run(self, source):
        source, name = textwrap.dedent(source), f"<cell {next(_numbers)}>"
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        exec(compile(source, name, "exec"), self.namespace)

    def claims(self, source):
        statements = ast.parse(textwrap.dedent(source)).body
        world = World(self.notebook, self._lookup)
        claims = tracer.trace(statements, world, {len(statements) - 1}, Hints()).total
        assert "could not be analysed" not in (claims.alone or ""), claims.alone
        return claims

    def _lookup(self, name):
        return [self.namespace[name]] if name in self.namespace else [], frozenset()

    def conflicts(self, first, second):
        earlier, later = self.claims(first), self.claims(second)
        found = [
            f"{each.cause.name} {each.subject} {each.by}".strip() for each in data_conflicts(later, earlier)
        ]
        return found + [f"FOREGROUND {each.foreground}" for each in (earlier, later) if each.foreground]
