"""Which pairs of cells are ordered, and for what. A line is: first cell >> second cell >> the reason.

`|` stands for a new line. With no second cell, the first is paired with itself.
"""
# ruff: noqa: E501

import pytest
from harness.tracing import Tracing

from gpucells.analysis.libraries.catalog import catalog

PRELUDE = """
import asyncio, collections, copy, dataclasses, functools, glob, itertools, json, logging, math, os, pickle
import importlib, random, shutil, signal, sys, time, zipfile
from pathlib import Path
import matplotlib.pyplot as plt, numpy as np, pandas as pd, torch, torch.nn as nn, torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score
from sklearn.model_selection import cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader, TensorDataset
from tqdm.auto import tqdm, trange
import torch.utils.checkpoint
import mine, other, theirs
from mine import Config, Net, Runner, train

X, y, A, L = torch.ones(8, 4), torch.ones(8), np.ones((4, 4)), [1, 2]
df = pd.DataFrame({"a": [1, 2], "b": ["x", "y"]})
data = TensorDataset(X, y)
loader = DataLoader(data, batch_size=2, shuffle=True)
act, flat = nn.ReLU(inplace=True), nn.Sequential(nn.Flatten(), nn.Dropout())
frozen = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)).requires_grad_(False).eval()
net = Net().requires_grad_(False).eval()
long = [*range(50_000)]
long[31_337] = X
config, options = Config(), {"width": 3, "out": "a.pt"}
configs = [Config()]
record = dataclasses.make_dataclass("Record", ["n", "log"], namespace={"__module__": __name__})(0, L)
thing = theirs.Thing(output_dir="runs")
log = logging.getLogger("traced")
log.handlers[:] = [logging.FileHandler("run.log", delay=True)]
np.save("mapped.npy", A)
mapped = np.load("mapped.npy", mmap_mode="r+")
limit = asyncio.Semaphore()
space = {}
exec("def hidden(t): t.add_(1)", space)
hidden = space.pop("hidden")
def rotate(a, b, c, d):
    a += 1
    return rotate(b, c, d, a)
"""

MINE = """
import dataclasses, os, torch
from torch import nn
import theirs
from parts.steps import step

HISTORY, RATE, count, CACHE = [], 0.1, 0, {}

@dataclasses.dataclass
class Config:
    width: int = 4
    out: str = "out"

class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, width), nn.ReLU(inplace=True))
        self.blocks = nn.ModuleList([nn.Linear(width, width) for _ in range(2)])
        self.relu = nn.ReLU(True)
    def forward(self, x):
        x = self.body(x)
        for block in self.blocks:
            x = x + self.relu(block(x))
        return x
    def save(self, path):
        torch.save(self.state_dict(), path)

class Runner:
    def __init__(self, model, config):
        self.model, self.config, self.losses = model, config, []
        self.opt = torch.optim.AdamW(model.parameters(), lr=RATE)
    def fit(self, loader):
        for xb, yb in loader:
            self.losses.append(step(self.model, self.opt, xb, yb))
        return self
    def spoil(self, t):
        t.zero_()

def train(X, y, width=4, out=None):
    torch.manual_seed(0)
    model = Net(width).to(X.device)
    opt = torch.optim.SGD(model.parameters(), lr=RATE)
    for i in range(0, len(X), 2):
        loss = step(model, opt, X[i : i + 2], y[i : i + 2])
    if out is not None:
        model.save(out)
    return loss

def scale(frame): frame["a"] *= 10
def record(value): HISTORY.append(value)
def remember(key): return CACHE.setdefault(key, [])
def bump():
    global count
    count += 1
def finish(folder): torch.save(1, os.path.join(folder, "best.pt"))
def delegate(t): theirs.work(t)
def move(): os.chdir("..")
"""

STEPS = """
from . import losses
def step(model, opt, x, y):
    loss = losses.mse(model(x).sum(1), y)
    opt.zero_grad(); loss.backward(); opt.step()
    return loss.item()
"""

THEIRS = """
class Thing:
    def __init__(self, **options): self.__dict__.update(options)
    def fit(self, *given): pass
def work(*given, **options): return given
"""

ORDERED = """
mine.scale(df) >> print(df) >> CHANGES df
mine.record(1) >> mine.record(2) >> CHANGES mine.HISTORY
mine.remember("a").append(1) >> print(mine.CACHE) >> CHANGES mine.CACHE
mine.bump() >> print(mine.count) >> CHANGES mine.count
mine.bump() >> from mine import count >> CHANGES mine.count
train(X, y) >> mine.RATE = 1 >> USES mine.RATE
train(X, y) >> setattr(mine, str(L), 1) >> USES mine
train(X, y) >> mine.step = print >> USES mine.step
mine.finish("d") >> torch.load("d/best.pt") >> WRITES_FILE d/best.pt
train(X, y, out="m.pt") >> torch.load("m.pt") >> WRITES_FILE m.pt
train(X, y, **options) >> torch.load("a.pt") >> WRITES_FILE a.pt
mine.delegate(X) >> print(X) >> CHANGES X theirs.work
mine.move() >> print(1) >> ALONE
Runner(Net(), config).spoil(X) >> print(X) >> CHANGES X
copy.deepcopy(Runner(Net(), config)).spoil(X) >> print(X) >> CHANGES X
copy.copy(Runner(Net(), config)).spoil(X) >> print(X) >> CHANGES X
import later|later.spoil(X) >> print(X) >> CHANGES X
from later import note|note(1) >> import later|print(later.NOTES) >> STATE later
import nowhere|nowhere.f(X) >> print(X) >> CHANGES X nowhere.f
theirs.work(X) >> print(X) >> CHANGES X theirs.work
theirs.work(batch=[{"x": A}]) >> print(A) >> CHANGES A
theirs.work(1) >> theirs.work(2) >> STATE theirs
theirs.work(1) >> print(thing) >> STATE theirs
theirs.Thing().fit(X) >> print(X) >> CHANGES X
theirs.Thing().inner.sum(X) >> print(X) >> CHANGES X
copy.deepcopy(thing).fit(X) >> print(X) >> CHANGES X
list(map(theirs.work, [X])) >> print(X) >> CHANGES X
theirs.work(output_dir="out") >> open("out/a.txt").read() >> WRITES_FILE out/a.txt
theirs.work(config) >> open("out/a.txt", "w") >> WRITES_FILE out/a.txt
thing.fit() >> open("runs/a.txt", "w") >> WRITES_FILE runs/a.txt
theirs.work(str(L).strip()) >> np.load("mapped.npy") >> WRITES_FILE mapped.npy
theirs.work() >> open("not-yet.txt") >> MAY_MAKE_FILE not-yet.txt
hidden(X) >> print(X) >> CHANGES X
pickle.load(open("f", "rb"))(X) >> print(X) >> CHANGES X
B = A.astype("float64", copy=False)|B *= 2 >> print(A) >> CHANGES A
np.fliplr(A)[0] = 2 >> print(A) >> CHANGES A
np.add(A, 1, A) >> print(A) >> CHANGES A
np.clip(A, 0, 1, A) >> print(A) >> CHANGES A
np.nan_to_num(A, copy=False) >> print(A) >> CHANGES A
np.ndarray.sort(A) >> print(A) >> CHANGES A
X.numpy().sort() >> print(X) >> CHANGES X
torch.Tensor.add_(X, 1) >> print(X) >> CHANGES X
list.append(L, 1) >> print(L) >> CHANGES L
h = nn.Flatten()(X)|h *= 2 >> print(X) >> CHANGES X
h = flat(X)|h *= 2 >> print(X) >> CHANGES X
h = F.dropout(X, training=False)|h *= 2 >> print(X) >> CHANGES X
h = +X|h *= 2 >> print(X) >> CHANGES X
act(X) >> print(X) >> CHANGES X
nn.LeakyReLU(0.1, True)(X) >> print(X) >> CHANGES X
nn.Sequential(nn.Identity(), nn.ReLU(inplace=True))(X) >> print(X) >> CHANGES X
copy.deepcopy(act)(X) >> print(X) >> CHANGES X
F.relu(X, True) >> print(X) >> CHANGES X
torch.func.functional_call(frozen, {}, X) >> frozen(X) >> CHANGES frozen
np.array(configs)[0].width = 1 >> print(configs) >> CHANGES configs
importlib.import_module("mine").bump() >> print(mine.count) >> CHANGES mine.count
pickle.load(open("f", "rb")).fit(X) >> print(X) >> CHANGES X
make_pipeline(StandardScaler(copy=False)).fit(A) >> print(A) >> CHANGES A
nn.DataParallel(act).module(X) >> print(X) >> CHANGES X
dataclasses.replace(record, n=1).log.append(1) >> print(L) >> CHANGES L
X.add_(1) >> print(long) >> CHANGES long
list(map(lambda t: t, [X]))[0].add_(1) >> print(X) >> CHANGES X
StandardScaler(copy=False).fit_transform(A) >> print(A) >> CHANGES A
df.fillna(0, inplace=True) >> print(df) >> CHANGES df
df.insert(0, "c", 1) >> print(df) >> CHANGES df
a, b, c, d = 0, 0, 0, X|for _ in L:|    a += 1|    a = b|    b = c|    c = d >> print(X) >> CHANGES X
a, b, c = 0, 0, X|for _ in L:|    for _ in L:|        a += 1|        a, b = b, c|    b = 0 >> print(X) >> CHANGES X
p, q, r = [], [], [X]|while L:|    for t in p: t.add_(1)|    p.extend(q)|    q.extend(r) >> print(X) >> CHANGES X
rotate(0, 0, 0, X) >> print(X) >> CHANGES X
torch.func.jvp(torch.sin, (X,), (X,)) >> >> STATE
torch.fx.symbolic_trace(net) >> X + 1 >>
torch.export.export(nn.Linear(4, 4), (X,)) >> >>
limit.locked() >> 1 >> FOREGROUND
asyncio.create_task(asyncio.sleep(1)) >> 1 >> FOREGROUND
signal.signal(2, print) >> 1 >> FOREGROUND
sys.path.append("a") >> 1 >> ALONE
os.environ.setdefault("A", "a") >> 1 >> ALONE
np.save("result_a.npy", A) >> glob.glob("result_*.npy") >> WRITES_FILE
np.save("d/e/a.npy", A) >> glob.glob("d/**/*.npy", recursive=True) >> WRITES_FILE
zipfile.ZipFile("a.zip").extractall("d") >> open("d/a") >> WRITES_FILE d/a
shutil.make_archive("a", "zip", "d") >> open("a.zip") >> WRITES_FILE a.zip
mapped[0] = 1 >> np.load("mapped.npy") >> WRITES_FILE mapped.npy
np.save("mapped.npy", A) >> mapped[1:].sum() >> WRITES_FILE mapped.npy
log.warning("a") >> open("run.log").read() >> WRITES_FILE run.log
logging.getLogger("traced").info("a") >> open("run.log").read() >> WRITES_FILE run.log
os.makedirs("new", exist_ok=True) >> open("new/a", "w") >> FOLDER new
shutil.rmtree("parts") >> os.makedirs("parts", exist_ok=True) >> FOLDER parts
os.mkdir("new") >> os.mkdir("new") >> WRITES_FILE new
torch.backends.cudnn.benchmark = True >> torch.ones(1) >> SETTING
os.environ["TRACED"] = str(2) >> 1 >> ALONE
Path("a").replace("b") >> open("b") >> WRITES_FILE b
"""

SIDE_BY_SIDE = """
train(X, y)
train(X, y, 8, out="a.pt") >> train(X, y, out="b.pt")
Runner(Net(config.width), config).fit(loader).losses[-1]
Runner(Net(), dataclasses.replace(config, width=2)).fit(DataLoader(data))
mine.bump() >> print(mine.RATE)
mine.record(1) >> train(X, y)
from later import fit|fit(X)
import later|later.fit(X) >> train(X, y)
theirs.work(1, lr=len(L) * 2) >> other.work(X.clone())
theirs.work("a.txt") >> np.load("mapped.npy")
frozen(X).argmax(1).eq(y).float().mean().item()
net(X).softmax(-1).cpu().numpy().tolist()
copy.deepcopy(net).train()(X).sum().backward()
layers = []|for _ in L: layers += [nn.Linear(4, 4), nn.ReLU(inplace=True)]|nn.Sequential(*layers)(X)
h = frozen(X)|h *= 2
h = F.relu(X @ X.T, inplace=True)|h += torch.cat([X, X]).mean()
B = A.astype("float32")|B *= np.linalg.norm(np.stack([A, A]), axis=0)
values, order = X.sort()|X[0].sort()
with torch.no_grad(), torch.autocast("cpu"): F.cross_entropy(frozen(X), y.long())
for i, (xb, yb) in enumerate(tqdm(loader)): print(f"{i}: {frozen(xb.to('cpu')).sum():.2f}")
bar = trange(3)|for i in bar: bar.set_postfix(loss=X[i].sum().item())
m = nn.Linear(4, 1)|o = torch.optim.Adam(m.parameters())|s = torch.optim.lr_scheduler.StepLR(o, 1)|m(X).sum().backward()|nn.utils.clip_grad_norm_(m.parameters(), 1)|o.step()|s.step()
torch.compile(Net())(X)
m = nn.Sequential(frozen, nn.Linear(4, 1))|o = torch.optim.SGD(m.parameters())|m(X).sum().backward()|o.step()
blocks = nn.ModuleList()|blocks.append(nn.Linear(4, 4))|blocks[0](X)
for xb, yb in DataLoader(data): xb += 1
mine.finish(dataclasses.replace(config, out="a").out) >> mine.finish(config.out)
torch.utils.checkpoint.checkpoint(torch.sin, X).sum()
torch.vmap(torch.sin)(X)
df.groupby("b")["a"].mean().sort_values().rename("m").to_dict()
df["b"].str.upper().replace("X", "Y").value_counts()
df["a"].add(1).apply(np.log).sum() + df.describe().T.loc["a", "mean"]
df.to_csv("a.csv") >> df.to_csv("b.csv")
df.to_csv() >> np.save("a.npy", A)
a, b = train_test_split(A)|accuracy_score(y, LogisticRegression().fit(a, y).predict(A))
cross_val_score(make_pipeline(StandardScaler(), LogisticRegression()), A, y).mean()
with open("a.txt", "w") as f: f.write(f"{X}") >> with open("b.txt", "w") as f: print(X, file=f)
json.dump(L, open("a.json", "w")) >> Path("b.json").write_text(json.dumps(L))
np.save("other.npy", A) >> glob.glob("result_*.npy")
print(sorted(L, key=abs), max(map(str, L)), math.sqrt(sum(L)), time.time(), file=sys.stderr)
c = collections.defaultdict(list)|c["a"].append(X)|collections.Counter(L).most_common(1)
print(os.environ["PATH"].split(":")[0].lower(), torch.__version__.split("."), sys.argv[0])
os.makedirs("new", exist_ok=True)|np.save("new/a.npy", A) >> Path("new").mkdir(exist_ok=True)|np.save("new/b.npy", A)
torch.backends.cudnn.benchmark = False|os.environ["TRACED"] = str(1)
logging.getLogger("other").info("a") >> print(X)
"""

DRAWS = """
X @ X.T >>
net(X).sum() >>
F.scaled_dot_product_attention(X, X, X).shape >>
df.sample(1, random_state=0) >>
np.random.default_rng(0).normal() >>
flat(X) >> torch
nn.Linear(1, 1) >> torch
for batch in loader: pass >> torch
for batch in DataLoader(data): pass >> torch
X.clone().normal_() >> torch
df.sample(1) >> numpy
random.choice(L) >> random
train(X, y) >> torch
theirs.work() >> cupy numpy random torch
"""


def rows(text):
    return [line.replace("|", "\n") for line in text.strip().splitlines()]


def parts(row):
    return [part.strip() for part in row.split(">>")]


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        notebook = Tracing(patch, tmp_path_factory.mktemp("traced"))
        notebook.write("mine.py", MINE)
        notebook.write("parts/__init__.py", "")
        notebook.write("parts/steps.py", STEPS)
        notebook.write("parts/losses.py", "def mse(a, b): return (a - b).pow(2).mean()")
        notebook.write(
            "later.py",
            """
            import os
            from parts.losses import *
            NOTES = []
            def spoil(t): t.zero_()
            def note(n): NOTES.append(n)
            def fit(t): return mse(t, t)
            if __name__ == "__main__": os.chdir("..")
            """,
        )
        notebook.install(patch, "theirs.py", THEIRS)
        notebook.install(patch, "other.py", THEIRS)
        patch.setenv("TRACED", "1")
        notebook.run(PRELUDE)
        yield notebook
        notebook.close()


@pytest.mark.parametrize("row", rows(ORDERED))
def test_ordered(notebook, row):
    first, second, reason = parts(row)
    found = notebook.conflicts(first, second or first)
    assert any(each.startswith(reason) for each in found), found


@pytest.mark.parametrize("row", rows(SIDE_BY_SIDE))
def test_side_by_side(notebook, row):
    first, second = (parts(row) * 2)[:2]
    assert notebook.conflicts(first, second) == []


@pytest.mark.parametrize("row", rows(DRAWS))
def test_generators_that_a_cell_may_draw_from(notebook, row):
    cell, families = parts(row)
    assert notebook.claims(cell).draws == set(families.split())


def test_assume_safe_lifts_every_guess(notebook):
    catalog.configure(["theirs", "mine"])
    try:
        cell = "theirs.work(X, 'a.txt')[0].fit(A)\nthing.fit(X)\nmine.scale(df)"
        assert notebook.conflicts(cell, cell) == []
        assert notebook.claims(cell).draws == set()
    finally:
        catalog.configure()


def test_a_call_that_disturbs_another_package_takes_turns_with_its_users(notebook):
    load = "import transformers\ntransformers.{}.from_pretrained('a')"
    assert notebook.conflicts(load.format("AutoModel"), "X + 1")[0].startswith("STATE torch")
    assert notebook.conflicts(load.format("AutoTokenizer"), "X + 1") == []


def test_the_code_that_was_imported_is_followed_after_its_file_is_edited(notebook):
    notebook.write("edited.py", "def kept(t): return t + 1\ndef changed(t): t.add_(1)")
    notebook.run("import edited")
    notebook.write("edited.py", "\n\ndef changed(t): pass\ndef kept(t): return t + 1")

    assert notebook.conflicts("edited.kept(X)", "print(X)") == []
    assert notebook.conflicts("edited.changed(X)", "print(X)")[0].startswith("CHANGES X")


def test_a_function_is_traced_once_for_like_arguments(notebook):
    calls = (f"def f{n}(t): return f{n + 1}(t * 2) + f{n + 1}(t * 3)" for n in range(40))
    notebook.write("deep.py", "\n".join([*calls, "def f40(t): return t + 1"]))
    notebook.run("import deep")

    assert notebook.conflicts("deep.f0(X)", "deep.f0(X)") == []
