"""The descriptions of libraries for training: against the libraries, and what they let overlap."""

import importlib

import pytest
from harness.described import Trial, misspelt
from harness.tracing import Tracing

from gpucells.analysis.interpreter import logs
from gpucells.analysis.libraries.catalog import catalog
from gpucells.model.claims import Cause, data_conflicts

torch = pytest.importorskip("torch")
np = pytest.importorskip("numpy")
pytestmark = pytest.mark.slow


PACKAGES = "lightning pytorch_lightning lightning_fabric torchmetrics timm einops xgboost optuna tensorboard"
PACKAGES += " fsspec"


@pytest.mark.parametrize("package", PACKAGES.split())
def test_every_name_exists(package):
    pytest.importorskip(package)
    owners, lacking = catalog.description(package).owners, set(misspelt(package))
    present = {
        name
        for owner, members in owners.items()
        for name in (*members.named, *(text for text, _ in members.patterns))
        if not {owner, f"{owner}.{name}"} & lacking
    }

    # An entry may list several owners, of which one has the name.
    assert [name for name in lacking if name in owners or name.rpartition(".")[2] not in present] == []


@pytest.fixture(autouse=True)
def one_thread():
    """Teams of threads only slow these small calls down."""
    with pytest.importorskip("threadpoolctl").threadpool_limits(1):
        yield


def check(trial, at_least):
    assert not trial.faults, "\n".join(trial.faults)
    assert len(trial.exercised) >= at_least, sorted(trial.exercised)


TENSORS = {
    "torch": torch,
    "scores": lambda: torch.tensor([0.1, 0.9, 0.6, 0.3]),
    "labels": lambda: torch.tensor([0, 1, 1, 0]),
    "table": lambda: torch.arange(1.0, 9.0).reshape(4, 2) / 9,
    "images": lambda: torch.linspace(0, 1, 2 * 3 * 32 * 32).reshape(2, 3, 32, 32),
}
ARRAYS = {"X": lambda: np.arange(24.0).reshape(12, 2) % 7, "y": lambda: np.arange(12) % 2}


def test_einops(tmp_path):
    layers = pytest.importorskip("einops.layers.torch")
    trial = Trial(tmp_path, TENSORS | {"layers": layers})
    patterns = ["'a b -> b a'", "'a b -> a b', 'sum'", "'a b'", "[[1], [1]], 'a *'"]

    trial.functions("einops", ["table()", "[table()], 'a *'", *(f"table(), {each}" for each in patterns)])
    trial.functions("einops.layers.torch", [*patterns, "'a b -> a c', 'b c', b=2, c=2"])
    trial.methods("layers.Rearrange('a b -> b a')", ["table()"], only="forward")
    trial.methods("layers.Reduce('a b -> a b', 'max')", ["table()"], only="forward")

    check(trial, 13)


def test_torchmetrics(tmp_path):
    metrics = pytest.importorskip("torchmetrics")

    def used(metric):
        metric.update(TENSORS["scores"](), TENSORS["labels"]())
        return metric

    trial = Trial(tmp_path, TENSORS | {"m": metrics, "used": used})
    pairs = ["scores(), labels()", "scores(), scores()", "labels(), labels()", "table(), table()"]
    pairs += [
        "scores(), labels(), 'binary'",
        "table(), labels(), 2",
        "table(), labels()",
    ]
    groups = "classification clustering pairwise regression segmentation"

    trial.functions(" ".join(f"torchmetrics.functional.{each}" for each in groups.split()), pairs)
    trial.functions("torchmetrics torchmetrics.classification torchmetrics.image", ["", "'binary'"])
    trial.functions("torchmetrics.functional.image", ["images(), images(), data_range=1.0"])
    for metric in ("m.Accuracy('binary')", "m.AUROC('binary')", "m.MetricCollection([m.F1Score('binary')])"):
        trial.methods(f"used({metric})", ["", pairs[0]], only="update forward compute reset clone state_dict")

    check(trial, 200)


def test_timm(tmp_path):
    timm = pytest.importorskip("timm")
    for module in ("loss", "optim", "scheduler", "utils"):
        importlib.import_module(f"timm.{module}")
    trial = Trial(tmp_path, TENSORS | {"timm": timm})
    model = "timm.create_model('test_resnet', num_classes=2, drop_rate=0.5)"

    trial.functions("timm", ["'test_vit'"])
    trial.functions("timm.layers timm.loss timm.data", ["", "4", "table()"], skip="resolve_*")
    trial.functions("timm.utils", ["table(), labels()"], only="accuracy")
    trial.methods(f"{model}.eval()", ["images()"], only="forward forward_features forward_intermediates")
    trial.methods(model, ["", "3"], only="get_classifier reset_classifier")
    trial.methods("timm.layers.DropPath(0.5).eval()", ["table()"], only="forward")
    trial.methods("timm.data.Mixup(num_classes=2)", ["images(), labels()[:2]"], only="__call__")

    check(trial, 25)


def test_xgboost(tmp_path):
    xgb = pytest.importorskip("xgboost")
    options = {"nthread": 1, "subsample": 0.5}

    def matrix():
        return xgb.DMatrix(ARRAYS["X"](), ARRAYS["y"](), nthread=1)

    made = {"matrix": matrix, "booster": lambda: xgb.train(options, matrix(), 2), "options": options.copy}
    trial = Trial(tmp_path, ARRAYS | made | {"new": lambda: xgb.XGBClassifier(n_estimators=2, n_jobs=1)})
    samples = ["", "X()", "X(), y()", "y()", "matrix()", "matrix(), 2", "'file.json'"]

    training = ["options(), matrix(), 2", "options(), matrix(), 2, evals=[(matrix(), 'a')], evals_result={}"]
    trial.functions("xgboost", [*samples[:3], *training], skip="plot_*")
    trial.methods("matrix()", samples[:4])
    trial.methods("booster()", samples)
    trial.methods("new().fit(X(), y())", samples)

    check(trial, 45)


def test_a_fitted_estimator_keeps_nothing_of_a_prediction(tmp_path):
    estimators = dict(pytest.importorskip("sklearn.utils").all_estimators())
    owners = catalog.description("sklearn").owners
    shared = [
        name
        for name, members in owners.items()
        if any(c.looks for each in members.named.values() for c in each)
    ]

    needed = {"SGDClassifier": {"loss": "log_loss"}, "SVC": {"probability": True}}

    def fitted(name):
        made = estimators[name](**needed.get(name, {}))
        made.set_params(
            **dict.fromkeys(made.get_params().keys() & {"n_estimators", "max_iter", "n_clusters"}, 2)
        )
        return made.fit(ARRAYS["y"]()) if name == "LabelEncoder" else made.fit(ARRAYS["X"](), ARRAYS["y"]())

    trial = Trial(tmp_path, ARRAYS | {"fitted": fitted})
    for name in shared:
        methods = "predict* decision_function score transform inverse_transform"
        trial.methods(f"fitted({name.rpartition('.')[2]!r})", ["X()", "X(), y()", "y()"], only=methods)

    check(trial, len(shared))


def test_optuna(tmp_path):
    optuna = pytest.importorskip("optuna")

    def objective(trial):
        return trial.suggest_float("x", 0, 1)

    def study():
        made = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=1))
        made.optimize(objective, 2)
        return made

    trial = Trial(tmp_path, {"study": study, "objective": objective})

    trial.functions("optuna optuna.samplers optuna.pruners", [""])
    trial.methods("study()", ["objective, 2", "'key', []", "{'x': 0.5}"])
    trial.methods("study()", [""], skip="optimize")
    trial.methods("study().ask()", ["", "'y', 1, 2", "'y', ['a']", "0.5, 1"])

    check(trial, 25)


def test_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    board = importlib.import_module("torch.utils.tensorboard")
    with board.SummaryWriter(tmp_path / "old") as writer:
        writer.add_scalar("loss", 1.0)
    trial = Trial(tmp_path, {"events": events})

    trial.functions("torch.utils.tensorboard", ["", "comment='a'", "'logs'"], only="SummaryWriter")
    trial.methods("events.EventAccumulator('old').Reload()", ["", "'loss'"])

    check(trial, 4)


LIT = """
import torch, {package} as L
from {loggers} import CSVLogger
from torch.utils.data import DataLoader
class Lit(L.LightningModule):
    def __init__(self, lr=0.1):
        super().__init__(); self.save_hyperparameters(); self.net = torch.nn.Linear(4, 1)
    def forward(self, x):
        return self.net(x)
    def training_step(self, x, i):
        loss = self(x).pow(2).mean(); self.log("loss", loss); return loss
    validation_step = test_step = training_step
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)
loader = DataLoader(torch.ones(2, 4))
"""
BOTH = [
    LIT.format(package="lightning", loggers="lightning.pytorch.loggers"),
    LIT.format(package="pytorch_lightning", loggers="pytorch_lightning.loggers"),
]


@pytest.fixture
def cells(monkeypatch, tmp_path):
    for package in PACKAGES.split():
        pytest.importorskip(package)
    monkeypatch.setattr(logs, "_kept_streams", lambda _: [])  # pytest keeps every message in one
    tracing = Tracing(monkeypatch, tmp_path)
    yield tracing
    tracing.close()


def test_a_trainer_adds_to_its_folder(cells):
    cells.run(
        f"{BOTH[0]}\ndef new(**options): return L.Trainer(max_epochs=1, enable_progress_bar=False, **options)"
    )
    cells.run("new().fit(Lit(), loader)")
    trial = Trial(cells.folder, cells.namespace)

    trial.functions("lightning.pytorch.callbacks lightning.pytorch.loggers", ["", "'logs'"])
    for options in ("", "default_root_dir='a'"):
        trial.methods(f"new({options})", ["Lit(), loader"], only="fit test")
    trial.methods("Lit()", ["", "torch.float64"], only="to double freeze unfreeze state_dict")

    check(trial, 18)


def causes(cells, first, second):
    return {each.cause for each in data_conflicts(cells.claims(second), cells.claims(first))}


@pytest.mark.parametrize("setup", BOTH, ids=["lightning", "pytorch_lightning"])
def test_what_waits_for_a_fit(cells, setup):
    cells.run(f"{setup}\nmodel = Lit(); own = L.Trainer(logger=CSVLogger('mine'))")
    fit = """
    L.seed_everything(1); t = L.Trainer({})
    t.fit(Lit(), loader); t.callback_metrics["loss"].item()""".format
    loop = """
    net = torch.nn.Linear(4, 1)
    for x in loader: net(x).sum().backward()
    torch.save(net.state_dict(), "a.pt")"""

    # A worker has its own state.
    for options in ("", "logger=False, enable_checkpointing=False", "logger=CSVLogger('logs')"):
        assert causes(cells, fit(options), fit(options)) == {Cause.STATE}
        assert cells.conflicts(fit(options), loop) == []
    for options in ("logger=False", "callbacks=[L.callbacks.ModelCheckpoint('best')]"):
        options = options.replace("L.", "L.pytorch." if "import torch, lightning" in setup else "L.")
        assert Cause.WRITES_FILE in causes(cells, fit(options), fit(options))
    for source, path in [
        (fit(""), "lightning_logs/version_0/metrics.csv"),
        (fit("default_root_dir='a'"), "a/lightning_logs/version_0/checkpoints/last.ckpt"),
        (fit("logger=CSVLogger('logs')"), "logs/lightning_logs/version_0/metrics.csv"),
        ("own.fit(model, loader)", "mine/lightning_logs/version_0/metrics.csv"),
    ]:
        assert Cause.WRITES_FILE in causes(cells, source, f"Lit.load_from_checkpoint({path!r})")
    cells.run("other = L.Trainer()")
    assert causes(cells, "own.fit(model, loader)", "other.fit(Lit(), loader)") == {Cause.STATE}
    assert cells.conflicts("other.fit(model, loader)", loop) == []
    assert Cause.CHANGES in causes(cells, "L.Trainer().fit(model, loader)", "print(model.net.weight)")
    for options in ("deterministic=True", "benchmark=False", "precision='64-true'", "detect_anomaly=True"):
        assert cells.claims(fit(options)).alone
    assert not cells.claims(fit("precision='bf16-mixed'")).alone


def test_every_hook_is_followed(cells):
    cells.run(BOTH[0])
    lightning, missed = cells.namespace["L"], []
    uses = {"LightningModule": "fit({})", "LightningDataModule": "fit(Lit(), {})", "Callback": "fit(Lit())"}
    for base, use in uses.items():
        hooks = [
            name for name in dir(getattr(lightning, base)) if name.startswith(("on_", "configure_", "setup"))
        ]
        hooks += [name for name in dir(getattr(lightning, base)) if name.endswith(("_step", "_dataloader"))]
        source = f"class Mine(L.{base}):\n" + "".join(
            f" def {h}(self, *a): open('{h}', 'w')\n" for h in hooks
        )
        fit = f"L.Trainer({'callbacks=[Mine()]' if base == 'Callback' else ''}).{use.format('Mine()')}"
        defined_here = cells.claims(source + fit)
        cells.run(source)
        for claims in (defined_here, cells.claims(fit)):
            missed += [hook for hook in hooks if str(cells.folder / hook) not in claims.files_written]
        assert len(hooks) >= 8

    assert missed == []


SHARED = """
import numpy as np, torch, einops, optuna, timm, torchmetrics, xgboost as xgb
from einops.layers.torch import Rearrange
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter
X, y = np.arange(24.0).reshape(12, 2), np.arange(12) % 2
images, labels = torch.ones(2, 3, 32, 32), torch.tensor([0, 1])
matrix = xgb.DMatrix(X, y)
booster = xgb.train({"nthread": 1}, matrix, 1)
trees, linear = xgb.XGBClassifier(n_estimators=1, n_jobs=1).fit(X, y), LogisticRegression().fit(X, y)
scaler = StandardScaler().fit(X)
folds, drawing_folds = KFold(2), KFold(2, shuffle=True, random_state=np.random.RandomState(0))
flatten = Rearrange("b c h w -> b (c h w)")
metric, other_metric = torchmetrics.Accuracy("binary"), torchmetrics.Accuracy("binary")
study, other_study = optuna.create_study(), optuna.create_study()
def objective(trial):
    trial.report(0.5, 1)
    if trial.should_prune(): raise optuna.TrialPruned()
    return trial.suggest_float("x", 0, 1) + len(trial.suggest_categorical("y", ["a", "b"]))
"""
SEARCH = """
s = optuna.create_study({}); s.optimize(objective, n_trials=2)
for key, value in s.best_trial.params.items(): print(key, value, s.best_value)""".format
OVERLAP = [
    "cross_val_score(LogisticRegression(), X, y, cv=folds)",
    "print(accuracy_score(y, linear.predict(scaler.transform(X))), trees.predict_proba(X).mean())",
    "xgb.train({}, matrix, evals=[(matrix, 'a')], evals_result={}).predict(matrix).mean()",
    "booster.predict(matrix).mean()",
    ("matrix.save_binary('a.bin')", "xgb.DMatrix(X, label=y); xgb.DMatrix(X * 2, y)"),
    "xgb.XGBRegressor().fit(X, y).score(X, y); xgb.train({}, xgb.DMatrix(X))",
    "einops.reduce(flatten(images), 'b n -> b', 'sum').sum()",
    "einops.rearrange(images, 'b ... -> ... b').mean()",
    "m = torchmetrics.Accuracy('binary').to('cpu'); m(labels, labels); m.compute().item(); m.reset()",
    ("metric.update(labels, labels); metric.compute()", "other_metric(labels, labels)"),
    """
net = timm.create_model("test_resnet", num_classes=2); opt = torch.optim.SGD(net.parameters(), 0.1)
torch.nn.functional.cross_entropy(net(images), labels).backward(); opt.step()
net.forward_features(images)""",
    SEARCH("sampler=optuna.samplers.TPESampler(seed=0)"),
    (SEARCH("storage='sqlite:///a.db'"), SEARCH("storage='sqlite:///b.db'")),
    ("study.optimize(objective, 2)", "other_study.optimize(objective, 2)"),
    "w = SummaryWriter(comment='a'); w.add_histogram('a', images); w.close()",
    ("with SummaryWriter('a') as w: w.add_scalar('a', 1)", "SummaryWriter(log_dir='b').add_scalar('a', 1)"),
]
ORDERED = [
    "cross_val_score(LogisticRegression(), X, y, cv=drawing_folds)",
    ("linear.predict(X)", "linear.fit(X, y)"),
    ("make_pipeline(scaler, LogisticRegression()).fit(X, y)", "scaler.transform(X)"),
    ("scaler.transform(X, copy=False)", "X.sum()"),
    ("trees.fit(X, y)", "trees.predict(X)"),
    ("xgb.train({}, matrix)", "matrix.set_weight(y)"),
    ("matrix.save_binary('a.bin')", "xgb.DMatrix('a.bin', label=y)"),
    ("booster.update(matrix, 1)", "booster.predict(matrix)"),
    ("booster.feature_names = ['a', 'b']", "booster.predict(matrix)"),
    ("einops.rearrange(images, 'b ... -> ... b').add_(1)", "images.sum()"),
    ("flatten(images).add_(1)", "images.sum()"),
    ("metric(labels, labels)", "metric.compute()"),
    ("study.optimize(objective, 2)", "print(study.best_params)"),
    SEARCH("storage='sqlite:///a.db'"),
    (SEARCH("storage='sqlite:///a.db'"), "open('a.db')"),
    ("stored.optimize(objective, 2)", "optuna.load_study(study_name='a', storage='sqlite:///c.db')"),
    ("study.optimize(objective, 2)", "optuna.logging.set_verbosity(0)"),
    "SummaryWriter('a')",
    ("SummaryWriter(comment='a')", "EventAccumulator('runs').Reload()"),
    ("writer.add_scalar('a', 1)", "EventAccumulator('live').Reload()"),
]


def test_what_overlaps_and_what_does_not(cells):
    cells.run(f"{SHARED}\nwriter = SummaryWriter('live'); writer.close()")
    cells.run("stored = optuna.create_study(storage='sqlite:///c.db', study_name='a')")

    def conflicts(pair):
        return cells.conflicts(*pair if isinstance(pair, tuple) else (pair, pair))

    assert {pair: found for pair in OVERLAP if (found := conflicts(pair))} == {}
    assert [pair for pair in ORDERED if not conflicts(pair)] == []
