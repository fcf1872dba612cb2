"""Random notebooks that run without error top to bottom.

Each variable keeps one type, so any statement may follow any other. In a template, `<tensor>` is
replaced by a variable of that type and `<Tensor>` by an expression of it.

With a `library`, most templates also exist as functions of a module, whose parameters are their holes.
"""

import ast
import builtins
import re
import textwrap
from dataclasses import dataclass

PRELUDE = """
import collections, copy, dataclasses, functools, heapq, itertools, json, os, pathlib, pickle, random, time
import numpy as np, pandas as pd, torch
for name in ("tmp", "err", "i", "k", "row"):
    globals().pop(name, None)
random.seed(0); np.random.seed(0); torch.manual_seed(0)
os.environ["PYTHONHASHSEED"], torch.backends.cudnn.benchmark = "0", False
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
print(os.environ["PYTHONHASHSEED"], torch.backends.cudnn.benchmark)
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
        int(copy.deepcopy(model)(torch.ones(4)).item() * 1000) % 97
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
with torch.no_grad():|    <int> = int(model(torch.ones(4)).item() * 1000) % 97
with torch.no_grad():|    model.weight[0, <digit>] = <Int> % 3
tuned = copy.deepcopy(model)|tuned(torch.ones(4)).backward()|<int> = int(tuned.bias.grad)
def step():|    return <int> + <digit>|def <getter>():|    return step()|<int> = <getter>() % 97
os.environ["PYTHONHASHSEED"] = str(<Int>)
<int> = int(os.environ["PYTHONHASHSEED"]) + torch.backends.cudnn.benchmark
torch.backends.cudnn.benchmark = <truth>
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

_HOLE = re.compile(r"<(\w+)>")
_IMPORTS = PRELUDE[: PRELUDE.index("for name in")]
_DEFINITIONS = PRELUDE[PRELUDE.index("@dataclasses") : PRELUDE.index("it, counter")]
_WITH_STATE = """
NOTES, count = [], 0
def note(value): NOTES.append(value)
def up(by):
    global count
    count = (count + by) % 97
    return count
def total(): return (sum(NOTES) + count) % 97
"""
_STATE_STATEMENTS = ["LIB.note(<Int>)", "LIB.NOTES.reverse()", "LIB.count = <Int>", "<int> = LIB.up(<Int>)"]
_STATE_EXPRESSIONS = ["LIB.total()", "LIB.count", "len(LIB.NOTES)"]


def _moved(template, name):
    """The template as a function, and as a call of that. None if it needs the notebook's own variables."""
    holes = iter(range(99))
    code = _HOLE.sub(lambda _: f"x{next(holes)}", template).replace("|", "\n").rstrip(";")
    parameters = [f"x{at}" for at in range(next(holes))]
    tree = ast.parse(code)
    found = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    stored = {node.id for node in found if not isinstance(node.ctx, ast.Load)}
    known = {*vars(builtins), *re.findall(r"\w+", _IMPORTS), "Box", "h", "same", "twice", *parameters}
    if stored - {"j", "_", "file"} or {node.id for node in found} - known - stored - {"v"} or "def " in code:
        return None
    *before, last = tree.body
    body = [*before, ast.Return(last.value) if isinstance(last, ast.Expr) else last]
    source = "\n".join(map(ast.unparse, body))
    call = f"LIB.{name}({', '.join(hole[0] for hole in _HOLE.finditer(template))})"
    return f"def {name}({', '.join(parameters)}):\n{textwrap.indent(source, '    ')}", call


def _library():
    templates = {"statement": _lines(STATEMENTS), **{kind: _CHOICES[kind] for kind in EXPRESSIONS}}
    templates["Int"] = [*templates["Int"], *(line.partition(" = ")[2] for line in _lines(UNSEEDED)[:2])]
    definitions = re.sub(r"^(o, p =|def [fg]\().*\n", "", _DEFINITIONS, flags=re.M)
    sources, calls = [_IMPORTS, definitions, _WITH_STATE], {kind: [] for kind in templates}
    for kind, forms in templates.items():
        moved = (
            _moved(form, f"{kind.lower()}_{at}")
            for at, form in enumerate(forms)
            if not re.search("import|print", form)
        )
        for source, call in filter(None, moved):
            sources.append(source)
            calls[kind].append(call + ";" * (kind == "statement"))
    calls["statement"] += _STATE_STATEMENTS
    calls["Int"] += _STATE_EXPRESSIONS
    return "\n".join(sources), calls


LIBRARY, _CALLS = _library()


def with_library(prelude, library):
    imports = "import LIB\nfrom LIB import Box, h, same, twice\nLIB.NOTES.clear(); LIB.count = 0"
    imports = imports.replace("LIB", library)
    return prelude.replace("o, p =", f"{imports}\no, p =")


@dataclass(frozen=True)
class Notebook:
    cells: tuple[tuple[bool, str], ...]  # whether it is a task, and its body
    rng: str

    def __repr__(self):
        """In the format of tests/cases, once the prelude is put in front."""
        return (
            "\n".join(f"# %%{' task' * task}\n{body}" for task, body in self.cells) + f"\n# rng: {self.rng}"
        )


def _fill(choose, choices, template):
    return _HOLE.sub(lambda hole: _fill(choose, choices, choose(choices[hole[1]])), template)


def _statement(choose, choices):
    code = _fill(choose, choices, "<statement>").replace("|", "\n")
    if choose(range(5)) == 4:
        code = _fill(choose, choices, choose(BLOCKS)) + "\n" + textwrap.indent(code, "    ")
    return code


def notebook(choose, portable=False, library=None):
    """`choose` picks one of a sequence. A `portable` one keeps to what can be changed in a worker."""
    rng = "exact" if library else choose(["split", "exact", "exact"])
    forms = _lines(STATEMENTS) + (_lines(UNSEEDED) if rng == "exact" else [])
    forms = [form for form in forms if not (portable and "(<int> + j for j in itertools.count())" in form)]
    choices = _CHOICES | {"statement": forms}
    for kind, calls in _CALLS.items() if library else ():
        choices[kind] = choices[kind] + [call.replace("LIB", library) for call in calls]
    cells = []
    for _ in range(choose(range(2, 8))):
        task = choose(range(4)) < 3
        statements = [_statement(choose, choices) for _ in range(choose(range(1, 5)))]
        if task:
            pause = f"time.sleep({choose([0, 0.01, 0.03, 0.06])} * SLOW)"
            statements.insert(choose(range(len(statements))), pause)
        cells.append((task, "\n".join(statements)))
    return Notebook(tuple(cells), rng)
