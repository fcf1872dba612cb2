"""Random notebooks that run without error top to bottom.

Each variable keeps one type, so any statement may follow any other. In a template, `<tensor>` is
replaced by a variable of that type and `<Tensor>` by an expression of it.
"""

import re
import textwrap
from dataclasses import dataclass

from hypothesis import strategies as st

PRELUDE = """
import collections, copy, dataclasses, functools, heapq, itertools, json, os, pathlib, pickle, random, time
import numpy as np, pandas as pd, torch
for name in ("tmp", "err", "i", "k", "row"):
    globals().pop(name, None)
random.seed(0); np.random.seed(0); torch.manual_seed(0)
a, b, c = 1, 2, 3
A, B = np.arange(4, dtype="float32"), np.ones(4, dtype="float32")
T, U, V = torch.from_numpy(A), torch.ones(4), torch.zeros(4)
L, M = [1, 2], [3]
bag, sack = [U], [V, torch.ones(4)]
D, E = {"x": T, "y": torch.ones(4)}, {"x": V, "y": U}
@dataclasses.dataclass
class Box:
    t: torch.Tensor
    log: list
    n: int = 0
    def bump(self, by):
        self.n += by
        return self.n
    @property
    def first(self):
        return self.t
o, p = Box(U, L), Box(torch.ones(4), [5])
def f(): return a
def g(): return len(L)
def h(t): t.add_(1)
def same(x): return x
def twice(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        function(*args, **kwargs)
        return function(*args, **kwargs)
    return wrapper
it, counter = itertools.count(), itertools.count(10)
model = torch.nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.001)
loss = model(torch.ones(4)).sum()
df = pd.DataFrame({"u": [1, 2], "v": [3, 4]})
one, two = pathlib.Path("one.txt"), pathlib.Path("two.txt")
one.write_text("1"); two.write_text("2");
"""

# An `itertools.count` cannot be changed to match a worker's copy.
PORTABLE_PRELUDE = PRELUDE.replace(
    "itertools.count(), itertools.count(10)", "iter(range(999)), iter([7] * 999)"
)

EPILOGUE = """
print(a, b, c, A, B, T, U, V, L, M, bag, sack, D, E, o, p, f(), g(), next(it), next(counter))
print(model.weight.tolist(), model.training, loss.item(), df.to_dict(), one.read_text(), two.read_text())
print([globals().get(name, "unset") for name in ("tmp", "err", "i", "k")], torch.is_grad_enabled())
"""

VARIABLES = {
    "int": "a b c",
    "tensor": "T U V",
    "array": "A B",
    "list": "L M",
    "bag": "bag sack",
    "dict": "D E",
    "box": "o p",
    "getter": "f g",
    "iterator": "it counter",
    "path": "one two",
    "key": "'x' 'y'",
    "digit": "1 2 3",
    "truth": "True False",
}

EXPRESSIONS = {
    "Int": """
        <int>
        <digit>
        (<int> + <int>) % 97
        <getter>()
        len(<list>)
        sum(<List>) % 97
        int(<Tensor>.sum()) % 97
        int(<array>.sum()) % 97
        next(<iterator>)
        <box>.bump(<digit>)
        <box>.n
        sum([<int> + j for j in range(2)])
        sum(<int> for _ in <list>) % 97
        max(<list>, key=lambda v: -v + <int>)
        (lambda: <int>)()
        int(<path>.read_text())
        int(df["u"].sum()) % 97
        int(model(torch.ones(4)).item() * 1000) % 97
        pickle.loads(pickle.dumps(<box>)).n
    """,
    "Tensor": """
        <tensor>
        <tensor>
        <tensor>[:]
        <tensor>.view(2, 2).reshape(4)
        <tensor>.clone()
        (<tensor> + <int>)
        torch.from_numpy(<array>)
        <bag>[-1]
        <bag>[0]
        <dict>[<key>]
        <dict>.get(<key>)
        next(iter(<dict>.values()))
        <box>.t
        <box>.first
        same(<tensor>)
        (<tensor> if <int> % 2 else <tensor>)
        [<tensor>, <tensor>][<int> % 2]
        getattr(<box>, "t")
    """,
    "List": """
        <list>
        <box>.log
        same(<list>)
        [<int>, <digit>]
        list(<list>)
    """,
}

STATEMENTS = """
<int> = <Int>
<int> += <Int>
<int>, <int> = <int>, <Int>
print(<Int>)
print(<Tensor>, <List>)
<tensor> = <Tensor>
<tensor> += <digit>
<Tensor>.add_(<Int>);
<Tensor>[<digit>] = <Int>
<Tensor>.numpy()[0] += 1
torch.neg(<tensor>.clone(), out=<Tensor>);
h(<Tensor>)
twice(h)(<Tensor>)
functools.partial(h, <Tensor>)()
list(map(h, <bag>));
<array> = <Tensor>.numpy()
<array>[<digit>] = <Int>
np.copyto(<array>, <int>)
<list> = <List>
<List>.append(<Int>)
<list> += [<digit>]
<List>.reverse()
heapq.heappush(<List>, <Int>)
<bag>.append(<Tensor>)
<bag>[0] = <Tensor>
<bag>.reverse()
<bag> = [<Tensor>, <Tensor>]
<bag> = <bag>
bag.append(<Tensor>); <tensor> = bag.pop(0)
sack.insert(0, <Tensor>); sack.pop().add_(1);
<dict>[<key>] = <Tensor>
<dict>[<key>] += 1
<dict>.update(<dict>)
<dict> = dict(<dict>)
<dict> = {"x": <Tensor>, "y": <Tensor>}
<box> = Box(<Tensor>, <List>)
<box> = copy.copy(<box>)
<box> = copy.deepcopy(<box>)
<box> = dataclasses.replace(<box>, n=<Int>)
<box>.t = <Tensor>
<box>.log = <List>
<iterator> = (<int> + j for j in itertools.count())
<iterator> = <iterator>
<getter> = lambda: <int> + len(<list>)
<getter> = functools.partial(len, <List>)
<getter> = <List>.__len__
def <getter>():|    return int(<tensor>.sum()) % 97
def <getter>(default=<list>):|    default.append(<int>)|    return len(default)
def <getter>():|    global c|    c = (c + <int>) % 97|    return c
@twice|def h(t):|    t[0] += <int>
def h(t):|    bag.append(t)|    del bag[0]
def mk(n):|    def up():|        nonlocal n|        n += 1|        return n|    return up|<getter> = mk(a)
class C:|    n = <int>|    def get(self):|        return self.n + <int>|<getter> = C().get
for row in <bag>:|    row += 1
for k, row in <dict>.items():|    row[0] = <Int>
for i in range(<int> % 3):|    tmp = i
[(tmp := j + <int>) for j in range(<int> % 2)];
tmp = <Int>
tmp = <Int>|del tmp
try:|    print(tmp)|except NameError:|    print("no tmp")
try:|    del tmp|except NameError:|    pass
try:|    1 / (<int> % 2)|except ZeroDivisionError as err:|    pass
match <List>:|    case [k, *_] if k % 2:|        tmp = k
import math as tmp
<path>.write_text(str(<Int>));
with open(<path>, "w") as file:|    json.dump(<int>, file)
df["u"] += <Int>
df.loc[0, "v"] = <Int>
df = df.copy()
loss = model(<tensor>.clone().clamp(-1, 1)).sum()|opt.zero_grad()|loss.backward()|opt.step()
model.train(<truth>);
torch.manual_seed(<Int>)|model = torch.nn.Linear(4, 1)|opt = torch.optim.SGD(model.parameters(), lr=0.001)
torch.manual_seed(<Int>)|<tensor> = torch.dropout(torch.ones(4), 0.5, True)
np.random.seed(<digit>)|np.random.shuffle(<array>)
random.seed(<Int>)|random.shuffle(<List>)
<int> = eval("<int> + 1")
os.environ["GENERATED"] = str(<Int>)|<int> = int(os.environ["GENERATED"])
"""

UNSEEDED = """
<int> = random.randrange(97)
<int> = int(np.random.randint(97))
<tensor> = torch.randint(9, (4,)).float()
"""

BLOCKS = ("if <int> % 2:", "for i in range(<int> % 3):", "with memoryview(b''):")


def _lines(text):
    return [line.strip() for line in text.strip().splitlines()]


_CHOICES = {kind: names.split() for kind, names in VARIABLES.items()}
_CHOICES |= {kind: _lines(forms) for kind, forms in EXPRESSIONS.items()}


@dataclass(frozen=True)
class Notebook:
    cells: tuple[tuple[bool, str], ...]  # whether it is a task, and its body
    rng: str

    def __repr__(self):
        """In the format of tests/cases, once the prelude is put in front."""
        return (
            "\n".join(f"# %%{' task' * task}\n{body}" for task, body in self.cells) + f"\n# rng: {self.rng}"
        )


def _fill(draw, template):
    return re.sub(r"<(\w+)>", lambda hole: _fill(draw, draw(st.sampled_from(_CHOICES[hole[1]]))), template)


def _statement(draw, forms):
    code = _fill(draw, draw(st.sampled_from(forms))).replace("|", "\n")
    if draw(st.integers(0, 4)) == 4:
        code = _fill(draw, draw(st.sampled_from(BLOCKS))) + "\n" + textwrap.indent(code, "    ")
    return code


@st.composite
def notebooks(draw, portable=False):
    """A `portable` one keeps to what can travel to a worker and be changed there."""
    rng = draw(st.sampled_from(["split", "exact"]))
    forms = _lines(STATEMENTS) + (_lines(UNSEEDED) if rng == "exact" else [])
    forms = [form for form in forms if not (portable and "(<int> + j for j in itertools.count())" in form)]
    cells = []
    for _ in range(draw(st.integers(2, 7))):
        task = draw(st.integers(0, 3)) < 3
        statements = [_statement(draw, forms) for _ in range(draw(st.integers(1, 4)))]
        if task:
            pause = f"time.sleep({draw(st.sampled_from([0, 0.01, 0.03, 0.06]))} * SLOW)"
            statements.insert(draw(st.integers(0, len(statements) - 1)), pause)
        cells.append((task, "\n".join(statements)))
    return Notebook(tuple(cells), rng)
