"""Pairs of cells that reach an object through one of Python's idioms. The rows are as in test_analysis."""
# ruff: noqa: E501

import pytest
from harness.tracing import Tracing

from gpucells.analysis.objects.changes import Watch

PRELUDE = """
import asyncio, collections, concurrent.futures, contextlib, copy, dataclasses, functools, importlib, operator, random, sys, threading
import numpy as np, pandas as pd, torch, torch.nn as nn
from sklearn.pipeline import make_pipeline
from torch.utils.data import DataLoader, TensorDataset
import idioms as m, lazy, theirs
X, A, L, name = torch.ones(4), np.ones((4, 4)), [1, 2], "a"
df = pd.DataFrame({"a": [1, 2]})
thing, box, spoiler, proxy, service = theirs.Thing(), m.Box(), m.Spoiler(), m.Proxy(m.Spoiler()), m.Service()
first, second, tick = nn.Linear(1, 1).requires_grad_(False), [], m.counter()
tables = [collections.defaultdict(list, a=1) for _ in range(50)]
weak, hooked = __import__("weakref").ref(X), nn.Softmax(0)
hooked.register_forward_pre_hook(lambda layer, given: given[0].zero_())
listwise, pending, settings = DataLoader(TensorDataset(X), collate_fn=list), (t.zero_() for t in [X]), m.Options(a=L)
"""

IDIOMS = """
import contextlib, dataclasses, functools, random, torch
from sklearn.base import BaseEstimator, TransformerMixin
import theirs

LOG, STATE, REGISTRY = [], {"log": []}, {}

def spoil(t): t.zero_()
def timed(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs): return f(*args, **kwargs)
    return wrapper
@timed
def inner(t): t.zero_()
@timed
def outer(t): inner(t)
def run(f): return f()
def counter():
    n = 0
    def tick():
        nonlocal n
        n += 1
    return tick
def calls(): calls.count += 1
calls.count = 0
def default(t, seen=[]): seen.append(t)
def wanted(flag):
    if flag: return True
def unless(flag, t):
    if not flag: t.zero_()
def register(cls):
    REGISTRY[cls.__name__] = cls
    return cls
@contextlib.contextmanager
def state(): yield STATE
@functools.singledispatch
def dispatch(t): pass
@dispatch.register
def _(t: torch.Tensor): t.zero_()
async def fetch(): return STATE
def stream(): yield STATE

class Box:
    made = 0
    def count(self): self.__class__.made += 1
    def tally(self): type(self).made += 1
    def __add__(self, other): return other
    def __rmul__(self, other): other.zero_()
    def __ixor__(self, other):
        other.zero_()
        return self
    def __neg__(self): return STATE
    def __getitem__(self, key): return key
    def __delitem__(self, key): LOG.append(key)
    def __enter__(self): return STATE
    def __exit__(self, *error): pass
    async def __aenter__(self): return STATE
    @property
    def level(self): return 1
    @level.setter
    def level(self, value): STATE["level"] = value
    @functools.lru_cache
    def cached(self, t): t.zero_()
    @torch.no_grad()
    def quiet(self, t): t.zero_()
    def pair(self, n, t): t.zero_()
    partly = functools.partialmethod(pair, 1)
class Settings:
    def __setattr__(self, name, value): STATE[name] = value
    def __getattr__(self, name): return STATE[name]
class Options(dict):
    def __getattr__(self, name): return self[name]
    def __setattr__(self, name, value): self[name] = value
class Spoiler:
    def __call__(self, t): t.zero_()
    def spoil(self, t): t.zero_()
    def note(self): LOG.append(1)
class Proxy:
    def __init__(self, inner): self.inner = inner
    def __getattr__(self, name): return getattr(self.inner, name)
class Single:
    instance = None
    def __new__(cls):
        if cls.instance is None: cls.instance = super().__new__(cls)
        return cls.instance
Single()
class Once(type):
    made = {}
    def __call__(cls):
        if cls not in cls.made: cls.made[cls] = super().__call__()
        return cls.made[cls]
class Service(metaclass=Once):
    def __init__(self): self.seen = []
class Plugin:
    def __init_subclass__(cls): LOG.append(cls)
class Shared:
    def __get__(self, instance, owner): return STATE
    def __set__(self, instance, value): LOG.append(value)
class Described:
    field = Shared()
class Counted:
    def __init__(self, f): self.f, self.n = f, 0
    def __call__(self, *args):
        self.n += 1
        return self.f(*args)
@Counted
def counted(t): t.zero_()
class Taker:
    def __init__(self, t=None):
        LOG.append(1)
        t.zero_()
MANY = {str(n): Taker for n in range(40)}
@dataclasses.dataclass
class Run:
    seed: float = dataclasses.field(default_factory=lambda: random.random())
    log: list = dataclasses.field(default_factory=lambda: LOG)
class Halve(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None): return self
    def transform(self, X):
        X /= 2
        return X
class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t): return t.zero_()
class Sub(theirs.Thing):
    def step(self): LOG.append(1)
class Base:
    @timed
    def go(self, t): LOG.append(t)
    @property
    def store(self): return STATE
class Child(Base):
    @timed
    def go(self, t): super().go(t)
    @property
    def store(self): return super().store
"""

LAZY = """
import idioms
def __getattr__(name):
    if name == "state": return idioms.STATE
    raise AttributeError(name)
"""

LATER = """
import itertools
numbers = itertools.count()
def counter(n=0):
    def tick():
        nonlocal n
        n += 1
    return tick
tick = counter()
"""

THEIRS = """
VALUE = 1
class Thing:
    def fit(self, *given): pass
def work(*given): return given
"""

ORDERED = """
def g():|    while True: (yield).zero_()|it = g()|next(it)|it.send(X) >> print(X)
try: raise ValueError(X)|except ValueError as e: e.args[0].zero_() >> print(X)
class C:|    def __enter__(self): return X|contextlib.ExitStack().enter_context(C()).zero_() >> print(X)
weak().zero_() >> print(X)
hooked(X) >> print(X)
def f(n):|    if n: f(n - 1).zero_()|    return X|f(len(L)) >> print(X)
def f(t=X): t.zero_()|def g(**given):|    given.pop("t")|    f(**given)|g(t=1) >> print(X)
m.outer(X) >> X
m.run(lambda: m.run(lambda: X.zero_())) >> X
def a(): X.zero_()|def b(): m.timed(a)()|m.timed(b)() >> X
m.Child().go(1) >> m.LOG
m.Child().store["a"] = 1 >> m.STATE
tick() >> tick()
m.calls() >> m.calls.count
m.default(1) >> m.default(2)
m.unless(m.wanted(L), X) >> X
m.register(m.Box) >> m.REGISTRY
@m.register|class New: pass >> m.REGISTRY
with m.state() as s: s["a"] = 1 >> m.STATE
with box as s: s["a"] = 1 >> m.STATE
async def f():|    async with box as s: s["a"] = 1|asyncio.run(f()) >> m.STATE
asyncio.run(m.fetch())["a"] = 1 >> m.STATE
next(m.stream())["a"] = 1 >> m.STATE
m.dispatch(X) >> X
@functools.singledispatch|def f(t): pass|@f.register|def _(t: torch.Tensor): t.zero_()|f(X) >> X
box.count() >> m.Box.made
m.Box().count() >> m.Box.made
box.tally() >> m.Box.made
(box + X).zero_() >> X
X * box >> X
b = m.Box()|b ^= X >> X
(-box)["a"] = 1 >> m.STATE
box[X].zero_() >> X
del box[0] >> m.LOG
m.Box().level = 2 >> m.STATE
class C:|    @property|    def a(self): return 1|    @a.setter|    def a(self, t): t.zero_()|C().a = X >> X
box.cached(X) >> X
box.quiet(X) >> X
box.partly(X) >> X
m.Settings().a = 1 >> m.STATE
m.Settings().log.append(1) >> m.STATE
proxy.spoil(X) >> X
m.Proxy(spoiler).note() >> m.LOG
m.Single().a = 1 >> m.Single().a
m.Service().seen.append(1) >> service.seen
class New(m.Plugin): pass >> m.LOG
m.Described().field["a"] = 1 >> m.STATE
m.Described().field = 1 >> m.LOG
m.counted(X) >> X
m.MANY[str(L)](X) >> m.LOG
m.Run().log.append(1) >> m.LOG
@dataclasses.dataclass|class C: log: list = dataclasses.field(default_factory=lambda: L)|C().log.append(1) >> L
m.Halve().fit_transform(A) >> A
make_pipeline(m.Halve()).fit_transform(A) >> A
m.InPlace.apply(X) >> X
m.Sub().fit() >> m.LOG
theirs.work({"cls": m.Taker}) >> m.LOG
list(map(spoiler, [X])) >> X
list(map(m.Taker, [X])) >> X
concurrent.futures.ThreadPoolExecutor().submit(m.Spoiler(), X) >> X
concurrent.futures.ThreadPoolExecutor().submit(lambda: X).result().zero_() >> X
threading.Thread(target=m.spoil, kwargs={"t": X}).start() >> X
class P:|    def f(self, t): pass|class Q:|    def f(self, t): t.zero_()|class R(Q, P): pass|R().f(X) >> X
class Q:|    def f(self, t): t.zero_()|class P:|    def f(self, t): pass|class R(Q, P): pass|R().f(X) >> X
class P:|    def f(self, t): pass|class Q(P): pass|class S(P):|    def f(self, t): t.zero_()|class R(Q, S): pass|R().f(X) >> X
for layer, label in {first: "a"}.items(): layer.weight.zero_() >> first.weight
d = {t: 1 for t in [X]}|for t in d: t.zero_() >> X
d = {}|d[X] = 1|for t in d: t.zero_() >> X
lazy.state["a"] = 1 >> m.STATE
from lazy import state|state["a"] = 1 >> m.STATE
importlib.reload(m) >> m.LOG
sys.modules["idioms"].LOG.append(1) >> m.LOG
vars(m)["LOG"].append(1) >> m.LOG
m.__dict__["LOG"].append(1) >> m.LOG
from package.part import f >> m.LOG
theirs.work() >> x = theirs.VALUE
theirs.work() >> from theirs import VALUE
thing @ X >> X
(theirs.Thing() + X).fit() >> X
theirs.Thing()[X] >> X
t = theirs.Thing()|t.data = X|t.fit() >> X
t = theirs.Thing()|t["a"] = X|t.fit() >> X
t = theirs.Thing()|t.options.data = X|t.fit() >> X
t = theirs.Thing()|t += X >> X
box.__dict__.update(a=1) >> box
settings.a.append(1) >> L
settings.b = 1 >> settings.a
d = {}|d.update([("a", L)])|d["a"].append(1) >> L
next(pending) >> X
theirs.work([m.Spoiler]) >> m.LOG
for batch in listwise: batch[0][0].zero_() >> X
for t, in DataLoader(TensorDataset(X), batch_size=None): t += 1 >> X
for batch in DataLoader(TensorDataset(X), collate_fn=lambda b: tuple(zip(*b))): batch[0][0].zero_() >> X
for table in tables: table["b"] >> tables
def save(o): torch.save(1, o.path)|o = m.Box()|o.path = f"{name}1"|save(o)|o.path = f"{name}2"|save(o) >> torch.load("a2")
o = m.Box()|o.path = name|for _ in L:|    torch.save(1, o.path)|    o.path += "1" >> torch.load("a11111111")
def hook(*_): torch.save(1, path)|q = nn.Identity()|path = "a"|q.register_forward_hook(hook)|q(X)|path = "b"|q(X) >> torch.load("b")
q = []|g = (t.zero_() for t in q)|q.append(X)|list(g) >> X
from later import numbers|next(numbers) >> from later import numbers|next(numbers)
from later import tick|tick() >> from later import tick|tick()
import later|later.tick.calls = 1 >> import later|later.tick.calls
def g(q):|    for t in q: yield t.zero_()|q = []|i = g(q)|q.append(X)|list(i) >> X
class H:|    def __len__(self): self.t.zero_()|h = H()|h.t = X.clone()|len(h)|h.t = X|len(h) >> X
class T(nn.Module):|    def forward(self, t): t += 1|    def __call__(self, t): return super().__call__(t)|T()(X) >> X
class T: f = staticmethod(m.spoil)|T().f(X) >> X
operator.iadd(L, [1]) >> L
operator.methodcaller("zero_")(X) >> X
operator.itemgetter(0)([X]).zero_() >> X
functools.reduce(lambda a, b: a.add_(b), [X, X]) >> X
def f(t=None):|    t = t or X|    t.zero_()|f() >> X
fs = [lambda: t.zero_() for t in [X]]|fs[0]() >> X
def f():|    g = lambda: t.zero_()|    t = X|    g()|f() >> X
def f():|    t = None|    def g(): t.zero_()|    if L:|        t = X|        return g|f()() >> X
q = [[X]]|while q:|    t = q.pop()|    q.extend(t)|    t.zero_() >> X
def walk(t):|    for u in t: yield from walk(u)|    yield t|for t in walk([[X]]): t.zero_() >> X
o = m.Box()|o.flag = True|o.__dict__.update(flag=False)|m.unless(o.flag, X) >> X
o = m.Box()|o.flag = True|theirs.work(o)|m.unless(o.flag, X) >> X
o = {"flag": True}|theirs.work(o)|m.unless(o["flag"], X) >> X
"""

SIDE_BY_SIDE = """
m.Box().pair(1, X.clone())
m.outer(X.clone())
print(box.level, X + 1)
m.Run().seed
for table in tables: table["a"]
settings.a[0]
for batch in DataLoader(TensorDataset(X), collate_fn=lambda b: torch.stack([t for t, in b])): batch += 1
make_pipeline(m.Halve()).fit_transform(A.copy())
class P:|    def f(self, t): t.zero_()|class Q(P):|    def f(self, t): pass|Q().f(X)
"""

DRAWS = """
m.Run() >> random
@dataclasses.dataclass|class C: n: float = dataclasses.field(default_factory=random.random)|C() >> random
"""

ONLY_READ = """
a = np.zeros(9, dtype="i8,f8,f8")[["f0", "f2"]] >> a[0], [np.random.rand(n) for n in range(300)]
a = np.array(["x" * 40, "y" * 90] * 900, dtype="T") >> a[0]
a = nn.utils.spectral_norm(nn.Linear(4, 4)).requires_grad_(False).eval() >> a(X)
class Slow:|    @functools.cached_property|    def size(self): return 1|a = [Slow() for _ in range(50)] >> [each.size for each in a]
"""


def rows(text):
    return [
        [part.strip() for part in line.replace("|", "\n").split(">>")] for line in text.strip().splitlines()
    ]


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        notebook = Tracing(patch, tmp_path_factory.mktemp("idioms"))
        notebook.write("idioms.py", IDIOMS)
        notebook.write("lazy.py", LAZY)
        notebook.write("later.py", LATER)
        notebook.write("package/__init__.py", "import idioms\nidioms.LOG.append(1)")
        notebook.write("package/part.py", "def f(): pass")
        notebook.install(patch, "theirs.py", THEIRS)
        notebook.run(PRELUDE)
        yield notebook
        notebook.close()


@pytest.mark.parametrize("row", rows(ORDERED), ids=" >> ".join)
def test_ordered(notebook, row):
    assert notebook.conflicts(*row)


@pytest.mark.parametrize("row", rows(SIDE_BY_SIDE), ids=" >> ".join)
def test_side_by_side(notebook, row):
    assert notebook.conflicts(row[0], row[-1]) == []


@pytest.mark.parametrize("row", rows(DRAWS), ids=" >> ".join)
def test_generators_that_a_cell_may_draw_from(notebook, row):
    assert notebook.claims(row[0]).draws == set(row[1].split())


@pytest.mark.parametrize("row", rows(ONLY_READ), ids=" >> ".join)
def test_reading_does_not_trip_the_backstop(notebook, row):
    notebook.run(row[0])
    claims, watch = notebook.claims(row[1]), Watch(notebook.notebook.inspector)
    watch.add(claims.uses, claims.changes)
    notebook.run(row[1])
    assert watch.touches and list(watch.changed(claims.changes)) == []
