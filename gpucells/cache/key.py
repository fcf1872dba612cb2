"""What is known of a run before it starts: its code, its inputs, and the files that they name."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from gpucells.cache import files, leftovers
from gpucells.cache.rules import Uncacheable
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.execute.namespace import ABSENT
from gpucells.model.errors import describe
from gpucells.model.paths import WILDCARD
from gpucells.serialize.fingerprint import Fingerprint, digest
from gpucells.tensors import autograd

Facts = dict[str, str]  # by a label such as "variable:x" or "file:data.csv", a digest
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.GeneratorExp)


def of_code(task: Task) -> str:
    """Comments and layout do not count, but for the lines by which a function's source is found."""
    assert task.body is not None
    program, spec, wanted = task.body.program, task.spec, task.spec.resources
    nodes = (node for statement in program.statements for node in ast.walk(statement))
    return digest(
        {
            "statements": list(map(ast.unparse, program.statements)),
            "lines": [node.lineno for node in nodes if isinstance(node, _DEFINITIONS)],
            "shown": sorted(program.displayed),
            "flags": program.flags,
            "names": [spec.collect, spec.scatter, spec.copy],
            "place": [wanted.device, wanted.mig, int(wanted.gpus) > 1, task.default_gpu],
            "exact": spec.exact_random,
            **({} if spec.seed is None else {"seed": spec.seed}),
            "rich": task.body.context.output.is_rich,
            "python": sys.version_info[:2],
        }
    )


class Key:
    def __init__(
        self, core: Core, task: Task, names: set[str], value: Callable[[str], Any], exact: bool = False
    ) -> None:
        """`value` gives an input once it is final. `names` are those that the cell is seen to read.

        An `exact` key counts even what earlier calls have left in libraries' objects.
        """
        assert task.body is not None
        self._task = task
        self.is_exact = exact
        kind = Fingerprint if exact else leftovers.WithoutLeftovers
        self.fingerprint = fingerprint = kind(core.namespace, core.notebook.inspector)
        nodes = [node for statement in task.body.program.statements for node in ast.walk(statement)]
        fingerprint.strings.update(
            node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)
        )
        for name in imports(nodes):
            if module := fingerprint.imported(name):
                self._take(f"module:{name}", module)
        done = (task.cell.claims.binds | task.body.program.bound) - names
        while pending := sorted((names | fingerprint.globals) - done):
            done.update(pending)
            for name in pending:
                if (found := value(name)) is not ABSENT:
                    self._take(f"variable:{name}", found)
        if task.cell.claims.backward and any(autograd.has_graph(each.tensor) for each in fingerprint.extents):
            raise Uncacheable("it computes gradients, and an input has an autograd graph")
        self.has_left_out = isinstance(fingerprint, leftovers.WithoutLeftovers) and fingerprint.has_left_out
        self.facts: Facts = fingerprint.digests() | self._outside()
        named = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        named |= {name for code in fingerprint.own_code for name in code.co_names}
        self.must_be_exact = self.has_left_out and not leftovers.REVEALING.isdisjoint(named)

    def _take(self, label: str, value: object) -> None:
        try:
            self.fingerprint.take(label, value)
        except Exception as error:
            raise Uncacheable(
                f"{subject(label)} holds a {self.fingerprint.last.__name__}, whose contents cannot be "
                f"compared ({describe(error)})"
            ) from None

    def _leave_out(self, path: str) -> bool:
        is_left_out = not self.is_exact and leftovers.is_mapped_rows(path)
        self.has_left_out |= is_left_out
        return is_left_out

    def _outside(self) -> Facts:
        strings, claims = self.fingerprint.strings, self._task.cell.claims
        paths = files.condensed(
            {
                *files.named_by(strings),
                *files.matching({*claims.files_read, *claims.files_assumed} - {WILDCARD}),
            }
        )
        facts = {f"file:{path}": files.contents(path, self._leave_out) for path in paths}
        facts |= {f"environment:{name}": digest(os.environ[name]) for name in os.environ if strings[name] > 0}
        if self._task.spec.scatter:
            facts["gpus:"] = str(len(self._task.demand.slots))
        return facts


def imports(nodes: list[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def difference(before: Facts, after: Facts) -> str | None:
    """The first label on which they differ."""
    return next((label for label in {**before, **after} if before.get(label) != after.get(label)), None)


def subject(label: str) -> str:
    kind, _, name = label.partition(":")
    return {
        "variable": f"`{name}`",
        "module": f"the module {name}",
        "file": name,
        "listing": f"the list of files in {name}",
        "status": name,
        "size": f"the size of {name}",
        "times": f"the time of {name}",
        "accessed": f"the time of {name}",
        "tree": f"a file in {name}",
        "folder": "the working folder",
        "imported": f"the module {name}",
        "environment": f"the environment variable {name}" if name else "the set of environment variables",
        "configured": f"an environment variable of {name}",
        "options": f"a setting of {name}",
        "global": name.replace(":", "."),
        "generator": f"the state of the random generator of {name}",
        "installed": f"the version of {name}",
        "loaded": f"the version of {name}",
        "settings": f"a setting of {name}",
        "option": name,
        "gpus": "the number of GPUs",
    }.get(kind, label)
