"""A trace that is used again must say what a new one would, whatever has changed in between."""

import ast
import contextlib
import gc
import io
import logging
import random
import re
import textwrap
import weakref

import pytest
from harness import grammar
from harness.traces import afresh, differences
from harness.tracing import Tracing

from gpucells.analysis.interpreter import reuse, tracer
from gpucells.analysis.interpreter.values import Live, one
from gpucells.analysis.interpreter.world import World
from gpucells.analysis.libraries.catalog import catalog
from gpucells.model.spec import Hints

NOTEBOOKS = 10


class Checked(Tracing):
    """Every trace is recorded, and compared with one that uses no record."""

    def __init__(self, monkeypatch, folder):
        super().__init__(monkeypatch, folder)
        self.reused = []
        find = reuse.find

        def counting(*arguments):
            found = find(*arguments)
            self.reused[-1] = found is not None
            return found

        monkeypatch.setattr(tracer, "LONG", 0)
        monkeypatch.setattr(reuse, "find", counting)
        monkeypatch.setattr(logging.root, "handlers", [])

    def trace(self, source, stores=(), pending=None, hints=None):
        def lookup(name):
            return ([], pending[name]) if name in (pending or ()) else self._lookup(name)

        statements, world = (
            ast.parse(textwrap.dedent(source)).body,
            World(self.notebook, lookup, list(stores)),
        )
        self.reused.append(False)
        found = tracer.trace(statements, world, (), hints or Hints())
        assert differences(found, afresh(statements, world, (), hints or Hints())) == {}, source
        return found


@pytest.fixture
def tracing(monkeypatch, tmp_path):
    with contextlib.closing(Checked(monkeypatch, tmp_path)) as made:
        yield made


MODULE = """
import collections, dataclasses, functools, json, logging, os, pathlib
import torch

LOG, OTHER, TABLE, NAME = [], [], {"a": []}, "name.txt"
logger = logging.getLogger("mine")

@dataclasses.dataclass
class Config:
    name: str = "a"
    rate: float = 0.1
    inplace: bool = False
    notes: list = dataclasses.field(default_factory=list)

class Base:
    def step(self): pass

class Loud:
    def step(self): LOG.append(1)

class Worker(Base):
    target = LOG

def helper(x=None): pass
def appends(x=None): LOG.append(1)
def default(into=LOG): into.append(1)
def keyword(*, into=LOG): into.append(1)
def closed(into):
    return lambda: into.append(1)
closure, bound = closed(LOG), functools.partial(keyword, into=LOG)

@functools.singledispatch
def dispatch(x): pass

def train(cfg, data=None):
    folder = pathlib.Path("runs") / cfg.name
    folder.mkdir(parents=True)
    (folder / f"{cfg.rate}.json").write_text(json.dumps(cfg.notes))
    logger.info("done")
    helper(data)
    cfg.notes.append(data)
    return {"name": cfg.name, "data": data}
"""
SETUP = """
import collections, functools, importlib, io, logging, os, numpy, torch, mine
from mine import Config, train
cfg, worker, X, Y = Config(), mine.Worker(), torch.ones(2), torch.ones(2)
things, table, counts = [X], {"a": X}, collections.defaultdict(int, a=1)
model, act = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.nn.ReLU()
frozen = torch.nn.Linear(2, 2).requires_grad_(False)
mode = torch.set_grad_enabled(True)
generator = numpy.random.default_rng(0)
draw = generator.permutation
"""

# A cell, and an edit after which it claims something else.
EDITS = {
    "function rebound": ("train(cfg)", "mine.helper = mine.appends"),
    "code replaced, as by autoreload": ("train(cfg)", "mine.helper.__code__ = mine.appends.__code__"),
    "module reloaded": (
        "mine.helper()",
        "open(mine.__file__, 'a').write('def helper(): OTHER.clear()'); importlib.reload(mine)",
    ),
    "global rebound": ("mine.appends()", "mine.LOG = mine.OTHER"),
    "global deleted": ("mine.appends()", "del mine.LOG"),
    "global string": ("open(mine.NAME, 'w')", "mine.NAME = 'other.txt'"),
    "default": ("mine.default()", "mine.default.__defaults__ = (mine.OTHER,)"),
    "keyword default": ("mine.keyword()", "mine.keyword.__kwdefaults__['into'] = mine.OTHER"),
    "closure": ("mine.closure()", "mine.closure.__closure__[0].cell_contents = X"),
    "partial": ("mine.bound()", "mine.bound.keywords['into'] = X"),
    "variant registered": ("mine.dispatch(1)", "mine.dispatch.register(int, mine.appends)"),
    "method patched": ("worker.step()", "mine.Base.step = mine.Loud.step"),
    "method overridden": ("worker.step()", "mine.Worker.step = mine.Loud.step"),
    "method on the instance": ("worker.step()", "worker.step = mine.appends"),
    "class of the instance": ("worker.step()", "worker.__class__ = mine.Loud"),
    "bases": ("worker.step()", "mine.Worker.__bases__ = (mine.Loud,)"),
    "class attribute": ("worker.target.append(1)", "mine.Worker.target = X"),
    "default factory": ("Config()", "Config.__dataclass_fields__['notes'].default_factory = mine.appends"),
    "library function patched": ("torch.tril(X)", "patch(torch, 'tril', mine.appends)"),
    "library method patched": ("X.tril()", "patch(torch.Tensor, 'tril', mine.appends)"),
    "library method added": ("X.mine()", "patch(torch.Tensor, 'mine', mine.appends, False)"),
    "attribute that names a file": ("train(cfg)", "cfg.name = 'b/c'"),
    "attribute of another type": ("train(cfg)", "cfg.name = X"),
    "attribute that is a flag": ("torch.nn.ReLU(cfg.inplace)(X)", "cfg.inplace = True"),
    "number that is a flag": ("torch.nn.ReLU(cfg.rate)(X)", "cfg.rate = 0.0"),
    "attribute that is a key": ("mine.TABLE.get(cfg.name).append(1)", "cfg.name = 'b'"),
    "compiled method rebound": ("draw(things)", "draw = generator.shuffle"),
    "item": ("table['a'].add_(1)", "table['a'] = Y"),
    "item added": ("for each in things: each.add_(1)", "things.append(Y)"),
    "key added": ("for each in table: each.add_(1)", "table[Y] = 1"),
    "key removed": ("counts['a']", "del counts['a']"),
    "alias made": ("things[0].append(Y); X[0].add_(1)", "things[0] = X = [X]"),
    "contents of an argument": ("print(things)", "things.append(iter(things))"),
    "layer set in place": ("act(X)", "act.inplace = True"),
    "layer added": ("model(X)", "model.append(torch.nn.Dropout())"),
    "hook added": ("frozen(X)", "frozen.register_forward_pre_hook(lambda layer, given: given[0].add_(1))"),
    "made trainable": ("frozen(X)", "frozen.requires_grad_(True)"),
    "moved": ("frozen.to('cpu')", "frozen.to('meta')"),
    "mode of a manager": ("with mode: model(X)", "mode.mode = False"),
    "handler added": ("train(cfg)", "patch(mine.logger, 'handlers', [logging.StreamHandler(io.StringIO())])"),
    "folder made": ("train(cfg)", "os.makedirs('runs/a')"),
    "link made": ("train(cfg)", "os.symlink('elsewhere', 'runs')"),
    "working folder": ("train(cfg)", "os.mkdir('inner'); os.chdir('inner')"),
    "environment": ("os.environ['MINE'] = '1'", "setenv('MINE', '1')"),
    "class defined": ("torch.save(X, 'x.pt')", "class New: pass"),
    "module written": ("import mine_too", "open('mine_too.py', 'w').close(); importlib.invalidate_caches()"),
    "name imported": ("import json", "import json"),
    "callee caught": ("torch.tril(X)", "patch(catalog, 'caught', {'torch.tril'})"),
}


@pytest.fixture
def project(tracing, monkeypatch):
    tracing.write("mine.py", MODULE)
    tracing.namespace.update(patch=monkeypatch.setattr, setenv=monkeypatch.setenv, catalog=catalog)
    tracing.run(SETUP)
    return tracing


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_seen(project, name):
    cell, edit = EDITS[name]
    project.trace(cell)
    before = project.trace(cell)
    assert project.reused[-1]
    project.run(edit)
    assert differences(before, project.trace(cell))


SWEEPS = {
    "objects": ("cfg_$ = Config('run $', 0.$); X_$ = torch.ones($)", "out_$ = train(cfg_$, X_$)"),
    "constants": ("", "out = train(Config(name='run $', rate=0.$), X)"),
    "variables": ("rate = 0.$", "out = train(Config(name=f'at {rate}', rate=rate))"),
    "results": ("results = globals().get('results', {}); results[$] = X", "results['$'] = train(cfg)"),
    "positions": ("runs = [Config(str(each)) for each in range(4)]", "out = train(runs[$])"),
    "paths": ("cfg.name = mine.pathlib.Path('$')", "out = train(cfg)"),
    "models": ("net_$ = torch.nn.Linear(2, $)", "for _ in range($): net_$(X).sum().backward()"),
    "functions": ("", "def scaled(): return X * $\nout_$ = train(cfg, scaled)"),
}


@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep_is_traced_once(project, name):
    for number in "123":
        setup, cell = (text.replace("$", number) for text in SWEEPS[name])
        project.run(setup)
        project.trace(cell)
    assert project.reused == [False, True, True]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("X = 1\nread_x()", "Y = 1\nread_x()"),
        ("Y = 1\nread_x()", "X = 1\nread_x()"),
        ("out = (X, Y)[0].add_(1)", "out = (X, Y)[1].add_(1)"),
        ("open('a', 'r')", "open('a', 'w')"),
        ("table['a'] = Y; table['a'].add_(1)", "table['b'] = Y; table['a'].add_(1)"),
        ("for _ in things: table['a'] += 1", "for _ in things: table['b'] += 1"),
        ("a = X; a.add_(1)", "a = X; Y.add_(1)"),
        ("size = length(things)", "size = eval(things)"),
        ("def f(n):\n if n == 1: X.add_(1)\nf(1)", "def f(n):\n if n == 2: X.add_(1)\nf(1)"),
    ],
)
def test_cells_that_only_look_alike(project, first, second):
    project.run("def read_x(): X.add_(1)")
    assert differences(project.trace(first), project.trace(second))


def test_unfinished_tasks_count(project):
    things, other = project.namespace["things"], project.namespace["Y"]
    cell = "for each in things: each.add_(1)"
    alone = project.trace(cell)
    assert differences(alone, project.trace(cell, stores=[{id(things): {0: one(Live(other))}}]))
    assert differences(alone, project.trace(cell, pending={"things": one(Live([other]))}))
    assert not differences(alone, project.trace(cell, stores=[{id(other): {0: one(Live(things))}}]))
    assert project.reused == [False, False, False, True]


def test_hints_count(project):
    cell = "X.add_(1)"
    assert differences(project.trace(cell), project.trace(cell, hints=Hints(readonly=("X",))))
    assert project.trace("Y.add_(1)", hints=Hints(readonly=("X",))).total.changes[0].region


def test_a_record_keeps_nothing_alive(project):
    project.run("""
        class Holder:
            data = torch.ones(2)
            def use(self, scale=torch.ones(2)): return self.data, scale
        holder, cfg.notes = Holder(), [model]
    """)
    cell = "out = train(cfg, holder.use()); things.append(model(X))"
    project.trace(cell)
    project.trace(cell)
    assert project.reused[-1]
    held = [project.namespace.pop(name) for name in ("Holder", "holder", "cfg", "model", "X")]
    left = list(map(weakref.ref, (*held, held[0].data, *held[0].use.__defaults__)))
    del held, project.namespace["things"], project.namespace["table"]
    gc.collect()
    assert [each() for each in left] == [None] * len(left)
    assert project.notebook.traces


def test_only_a_long_trace_is_recorded(monkeypatch, tmp_path):
    tracing = Tracing(monkeypatch, tmp_path)
    tracing.run("log = []\ndef long():\n" + "    log.append(1)\n" * tracer.LONG)
    assert tracing.claims("log.append(1)").changes
    assert not tracing.notebook.traces
    assert tracing.claims("long()").changes
    assert tracing.notebook.traces


def _varied(cell, choose):
    """With other digits, and with the variables of one type exchanged."""
    names = choose(list(grammar.VARIABLES.values())).split()
    others = dict(zip(names, [*names[1:], names[0]], strict=True))
    cell = re.sub(r"(?<![.\w])[A-Za-z]+\b(?!')", lambda found: others.get(found[0], found[0]), cell)
    return re.sub(r"(?<![.\w])\d\b", lambda found: choose([found[0], choose("0123")]), cell)


@pytest.mark.parametrize("library", [None, "mine"])
def test_generated_notebooks(tracing, monkeypatch, library):
    """Each cell is traced again, and varied, as the notebook runs and its objects change."""
    torch = pytest.importorskip("torch")
    pytest.importorskip("pandas")
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    tracing.write("mine.py", grammar.LIBRARY)
    tracing.namespace["SLOW"] = 0
    for number in range(NOTEBOOKS):
        choose = random.Random(f"{library} {number}").choice
        cells = [body for _, body in grammar.notebook(choose, library=library).cells]
        tracing.run(grammar.with_library(grammar.PRELUDE, library) if library else grammar.PRELUDE)
        for cell in cells:
            for each in cells:
                tracing.trace(each)
            tracing.trace(_varied(cell, choose))
            with contextlib.redirect_stdout(io.StringIO()), torch.enable_grad():
                tracing.run(cell)
    assert sum(tracing.reused) > len(tracing.reused) / 4
