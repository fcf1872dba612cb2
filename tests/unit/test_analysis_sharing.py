"""What two cells may share: a trainable model, the settings that seeding makes, and a folder of results."""

import pytest
from harness.tracing import Tracing

PRELUDE = """
import copy, dataclasses, os, random, subprocess, threading, types
from pathlib import Path
import numpy as np, torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU())
        self.head = nn.Linear(4, 1)
    def forward(self, x):
        return self.head(self.body(x))
    @torch.no_grad()
    def predict(self, x):
        return self(x).argmax(-1)

class Counting(Net):
    calls = 0
    def forward(self, x):
        self.calls += 1
        return super().forward(x)

X = torch.ones(8, 4)
model, training, counting = Net().eval(), Net(), Counting().eval()
lazy, capped = nn.LazyLinear(2).eval(), nn.Sequential(nn.Embedding(4, 4, max_norm=1.0)).eval()
mixed = torch.autocast("cpu")
old_loss, opt = model(X).sum(), torch.optim.SGD(model.parameters(), 0.1)

def evaluate(net):
    net.eval()
    total = 0
    with torch.no_grad():
        for x in X.split(2):
            total += net(x.to(next(net.parameters()).device)).sum().item()
    return total

@torch.inference_mode()
def score(net):
    return net(X).mean()

@torch.enable_grad()
def attack(net):
    net(X).sum().backward()

def tune(base):
    net = copy.deepcopy(base).train()
    opt = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(2):
        opt.zero_grad(); net(X).sum().backward(); opt.step()
    return net

def seed_everything(seed, deterministic=True):
    random.seed(seed)
    os.environ["PYTHONHASHSEED"] = str(seed)
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    np.random.seed(seed)
    torch.manual_seed(seed)
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(seed)
        torch.backends.cudnn.benchmark = False
    if deterministic:
        torch.backends.cudnn.deterministic = True
        torch.use_deterministic_algorithms(True, warn_only=True)

@dataclasses.dataclass
class Config:
    name: str = "run"
    out: Path = Path("runs")
    lr: float = 0.1
    @property
    def folder(self):
        return self.out / self.name

@dataclasses.dataclass
class Derived(Config):
    def __post_init__(self):
        self.target = Path(self.out) / self.name

base = Config()

def save(cfg):
    folder = cfg.out / cfg.name
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(X, folder / "best.pt")
    with open(cfg.folder / f"{cfg.lr}.json", "w") as file:
        file.write(str(dataclasses.asdict(cfg)))
"""


@pytest.fixture(scope="module")
def tracing(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        tracing = Tracing(monkeypatch, tmp_path_factory.mktemp("sharing"))
        tracing.run(PRELUDE)
        yield tracing
        tracing.close()


@pytest.mark.parametrize(
    "cell",
    [
        "a = evaluate(model)",
        "a = score(model).item(); print(a)",
        "a = model.predict(X).float().mean()",
        "with torch.no_grad():\n    out = model(X)\nprint((out * 2).softmax(0).numpy())",
        "with torch.inference_mode(), torch.autocast('cpu'):\n    a = sum(model(x).sum() for x in [X])",
        "@torch.no_grad()\ndef f():\n    return model(X)\na = f().sum()",
        "@torch.no_grad\ndef f():\n    return model(X)\na = f().sum()",
        "with torch.no_grad():\n    y = model(X)\nstudent = Net()\n(student(X) - y).sum().backward()",
        "a = tune(model)",
        "a = tune(training); b = evaluate(a)",
        "a = tune(counting)",
        "a = Net(); a.load_state_dict(copy.deepcopy(model.state_dict()))",
        "print(model)\nmodel",
        "a = evaluate(model.to('cpu'))",
        "a = Net(); a.load_state_dict(model.state_dict())",
    ],
)
def test_a_model_that_is_only_evaluated_or_copied_is_shared(tracing, cell):
    assert tracing.conflicts(cell, cell) == []


@pytest.mark.parametrize(
    "cell",
    [
        "out = model(X)",
        "a = score(model); model(X).sum().backward()",
        "a = evaluate(model); out = model(X)",
        "with torch.no_grad():\n    attack(model)",
        "with torch.no_grad():\n    with torch.enable_grad():\n        out = model(X)",
        "with torch.no_grad(), torch.set_grad_enabled(bool(X.sum())):\n    out = model(X)",
        "with torch.inference_mode(False):\n    out = model(X)",
        "with torch.no_grad():\n    old_loss.backward()",
        "with torch.no_grad():\n    opt.step()",
        "with torch.no_grad():\n    torch.optim.SGD(model.parameters(), 0.1).step()",
        "with torch.no_grad():\n    for p in model.parameters():\n        p -= 1",
        "with torch.no_grad():\n    later = (model(x) for x in [X])\nfor out in later:\n    pass",
        "with torch.no_grad():\n    later = map(model, [X])\nouts = list(later)",
        "with torch.no_grad():\n    weights = list(model.parameters())\nweights[0].sum().backward()",
        "with torch.no_grad():\n    threading.Thread(target=lambda: model(X)).start()",
        "with torch.autocast('cpu'):\n    (Net()(X) - score(model)).sum().backward()",
        "copy.copy(model)(X).sum().backward()",
        "model.train()",
        "model.to(torch.float64)",
        "model.to('meta')",
        "for p in model.parameters():\n    out = p * 2",
        "with torch.no_grad():\n    nn.utils.clip_grad_value_(model.parameters(), 1)",
        "with mixed:\n    (Net()(X) - score(model)).sum().backward()",
    ],
)
def test_any_other_use_is_ordered(tracing, cell):
    assert any("CHANGES" in each for each in tracing.conflicts(cell, "a = score(model)"))
    assert any("USES" in each for each in tracing.conflicts("a = tune(model)", cell))


@pytest.mark.parametrize("name", ["training", "counting", "lazy", "capped"])
def test_a_model_that_changes_without_gradients_is_ordered(tracing, name):
    assert f"CHANGES {name}" in tracing.conflicts(f"score({name})", f"score({name})")


WORK = "\na = (X @ X.T).sum()"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("seed_everything(1)" + WORK, "seed_everything(2)" + WORK),
        (
            "device = torch.device('cpu'); seed_everything(1)" + WORK,
            "seed_everything(1)" + WORK,
        ),
        ("seed_everything(1)" + WORK, "a = np.ones(3).sum(); print(os.path.join('a', 'b'))"),
        ("for seed in range(3):\n    seed_everything(seed); X @ X.T", "seed_everything(1)" + WORK),
        ("torch.backends.cudnn.enabled = True" + WORK, WORK),
        ("os.environ['PYTHONHASHSEED'] = str(random.random())" + WORK, WORK),
    ],
)
def test_cells_that_agree_on_the_settings_overlap(tracing, first, second):
    assert tracing.conflicts(first, second) == tracing.conflicts(second, first) == []
    assert not tracing.claims(first).alone


@pytest.mark.parametrize(
    "other",
    [
        WORK,
        WORK + "\nseed_everything(1)",
        "seed_everything(1, deterministic=False)" + WORK,
        "if random.random() > 0.5:\n    seed_everything(1)" + WORK,
        "for seed in []:\n    seed_everything(seed)" + WORK,
        "for seed in [1]:\n    if random.random():\n        break\n    seed_everything(seed)" + WORK,
        "torch.backends.cudnn.deterministic = False",
        "print(torch.backends.cudnn.deterministic)",
        "print(torch.are_deterministic_algorithms_enabled())",
        "a = os.environ['PYTHONHASHSEED']",
        "a = os.getenv('PYTHONHASHSEED')",
        "a = dict(os.environ)",
        "seed_everything(2); subprocess.run('date')",
    ],
)
def test_a_cell_that_could_see_the_change_is_ordered(tracing, other):
    for pair in (("seed_everything(1)", other), (other, "seed_everything(1)")):
        assert any(each.startswith("SETTING") for each in tracing.conflicts(*pair))


@pytest.mark.parametrize(
    "cell",
    [
        "save(Config(name='{}'))",
        "cfg = Config('{}', lr=0.5)\nsave(cfg)",
        "cfg = dataclasses.replace(base, name='{}')\nsave(cfg)",
        "cfg = dataclasses.replace(Config(lr=1), name='{}')\nsave(cfg)",
        "cfg = Config(out=Path('{}'))\nsave(cfg)",
        "cfg = Config()\ncfg.name = '{}'\nsave(cfg)",
        "cfg = copy.deepcopy(base)\ncfg.name = '{}'\nsave(cfg)",
        "cfg = Derived(name='{}')\ntorch.save(X, cfg.target)",
        "def run(name):\n    cfg = copy.deepcopy(base)\n    cfg.lr = 1\n"
        "    cfg.name = name\n    save(cfg)\nrun('{}')",
        "for _ in range(2):\n    cfg = Config()\n    cfg.name = '{}'\n    save(cfg)",
        "save(Config(**{{'name': '{}'}}))",
        "cfg = types.SimpleNamespace(out=Path('runs'), name='{}')\ntorch.save(X, cfg.out / cfg.name)",
        "cfg = dict(out='runs', name='{}')\ntorch.save(X, os.path.join(cfg['out'], cfg['name'], 'x.pt'))",
    ],
)
def test_runs_with_a_folder_each_overlap(tracing, cell):
    assert tracing.conflicts(cell.format("a"), cell.format("b")) == []
    assert any("FILE" in each for each in tracing.conflicts(cell.format("a"), cell.format("a")))


@pytest.mark.parametrize(
    "cell",
    [
        "cfg = Config()\nif X.sum():\n    cfg.name = 'a'\nsave(cfg)",
        "cfg = Config()\nother = copy.copy(cfg)\ncfg.name = 'a'\nsave(other)",
        "cfg = Config()\nothers = copy.deepcopy([cfg])\ncfg.name = 'a'\nsave(others[0])",
        "cfg = Config()\ncfg.old = copy.copy(cfg)\ncfg.name = 'a'\nsave(cfg.old)",
        "try:\n    cfg = Config()\n    cfg.name = 'a' + X\nexcept TypeError:\n    pass\nsave(cfg)",
        "cfg = Config()\nsave(cfg)\ncfg.name = 'a'",
        "all = [Config() for _ in 'ab']\ncfg = all[0]\ncfg.name = 'a'\nsave(all[1])",
        "cfg = copy.deepcopy(base)\nother = copy.deepcopy(base)\ncfg.name = 'a'\nsave(other)",
        "other = copy.deepcopy(base)\ncfg = copy.deepcopy(base)\ncfg.name = 'a'\nsave(other)",
    ],
)
def test_a_run_that_may_keep_the_default_folder_is_ordered(tracing, cell):
    assert any("FILE" in each for each in tracing.conflicts(cell, "save(Config())"))


def test_what_a_polars_object_hides_is_ordered(tracing):
    pytest.importorskip("polars")
    tracing.run(
        "import polars as pl\nA, B, seen = np.arange(4.0), np.arange(4.0), []\n"
        "frame, doubled = pl.DataFrame({'map': A, 's': list('abcd')}), pl.col('map') * 2\n"
        "noted = pl.col('map').map_elements(seen.append)\nquery = frame.lazy().select(noted)"
    )

    assert tracing.conflicts("frame.select(doubled)", "B[0] = 1") == []
    assert "USES A" in tracing.conflicts("frame.select(doubled)", "A[0] = 1")
    for cell in ("frame.select(noted)", "query.collect()"):
        assert "cannot be seen" in tracing.claims(cell).alone


@pytest.mark.parametrize(
    "cell", ["proxy[1] = 6", "held[0].add_(1)", "table['x'].zero_()", "refs[0]().zero_()"]
)
def test_a_change_through_a_weak_reference_is_ordered(tracing, cell):
    tracing.run(
        "import weakref\nproxy, table = weakref.proxy(X), weakref.WeakValueDictionary(x=X)\n"
        "held, refs = [proxy] * 50, [weakref.ref(X)] * 50"
    )

    assert "CHANGES X" in [each[:9] for each in tracing.conflicts(cell, "print(X)")]
