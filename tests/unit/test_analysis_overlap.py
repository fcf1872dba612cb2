"""Cells as researchers write them, over the modules in samples/lab: each must overlap with its twin."""

import logging
import shutil
from pathlib import Path

import pytest
from harness.tracing import Tracing

SAMPLES = Path(__file__).parents[1] / "samples"
CELLS = dict(part.split("\n", 1) for part in (SAMPLES / "overlap.txt").read_text().split("\n## ")[1:])

PRELUDE = """
import argparse, collections, copy, csv, dataclasses, datetime, gc, itertools, json, logging, math, os, re
import statistics, time
from pathlib import Path
import matplotlib.figure, numpy as np, pandas as pd, torch, torch.nn as nn, torch.nn.functional as F
import cupy as cp, torchvision
from sklearn import metrics
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader, Subset
from tqdm.auto import tqdm, trange
import gpucells
from lab import data, engine, gpt, nets
from lab.engine import Config

device, OUT, log = "cpu", Path("out"), logging.getLogger("sweep")
X, y, A, target = torch.ones(10, 4), torch.ones(10), np.eye(10, 4), np.arange(10) % 2
images, labels, ids = torch.ones(2, 3, 8, 8), torch.ones(2).long(), torch.ones(2, 8).long()
tokens, letters, lines = np.ones(99, "uint16"), list("abcdefghijklmnop"), ["one line", "another"]
df = pd.DataFrame({"name": ["p.png", "q.png"], "label": [0, 1], "u": [1.0, 2.0], "v": [3.0, 4.0]})
columns, grid, folds = ["u", "v"], {"max_depth": [1, 2]}, KFold(2, shuffle=True, random_state=0)
settings = {"optimizer": "Adam", "options": {"lr": 0.1}, "rates": [0.1, 0.2]}
gpt_options, namespace = {"n_layer": 2}, argparse.Namespace(lr=0.1)
config, config_a, config_b = Config(), Config(name="a"), Config(name="b")
trainer_a, trainer_b = engine.Trainer(config_a), engine.Trainer(config_b)
table, criterion = data.Table(A, target), nn.CrossEntropyLoss()
train_loader, valid_loader = data.loaders(table, 2)
picture_loader = DataLoader(data.Pictures(df, "pictures", data.transform(True)))
resnet, *ensemble = (nets.resnet().eval().requires_grad_(False) for _ in range(4))
language = gpt.GPT(gpt.GPTConfig(n_layer=12)).eval().requires_grad_(False)
"""


@pytest.fixture(scope="module")
def tracing(tmp_path_factory):
    for package in ("cupy", "matplotlib", "pandas", "sklearn", "torchvision", "tqdm"):
        pytest.importorskip(package)
    folder = tmp_path_factory.mktemp("overlap")
    shutil.copytree(SAMPLES / "lab", folder / "lab")
    with pytest.MonkeyPatch.context() as monkeypatch:
        tracing = Tracing(monkeypatch, folder)
        tracing.run(PRELUDE)
        yield tracing
        tracing.close()


@pytest.mark.parametrize("title", CELLS)
def test_twins_overlap(tracing, title, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])  # pytest's would be a stream that both write to
    first, second = (CELLS[title].replace("$", twin) for twin in "ab")
    claims = tracing.claims(first)
    assert not claims.undescribed
    assert tracing.conflicts(first, second) == []
    assert title.endswith("draws") or not claims.draws


SPOILER = """
class Spoil(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, saved):
        ctx.save_for_backward(saved)
        columns.append("w")
        return x.add_(1)
    @staticmethod
    def backward(ctx, grad):
        ctx.saved_tensors[0].zero_()
Spoil.apply(X, y)
"""


@pytest.mark.parametrize(
    ("cell", "name"),
    [
        (SPOILER, "X"),
        (SPOILER, "y"),
        (SPOILER, "columns"),
        ("nn.ModuleDict(dict(act=nn.ReLU(True))).act(X)", "X"),
        ("{**settings, 'seed': 1}['rates'].append(1)", "settings"),
        ("box = []\nprint(box)\nbox.append(trainer_a)\nprint(box)", "trainer_a"),
        ("(X.view(-1) if y else X.clone()).flatten().zero_()", "X"),
    ],
)
def test_the_same_forms_are_ordered_where_they_change_something(tracing, cell, name):
    assert f"CHANGES {name}" in tracing.conflicts(cell, f"print({name})")
