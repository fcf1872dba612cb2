"""The count may be too high, which costs a wait, but never too low."""

import ast
import math

import pytest

from gpucells.analysis.trainer_count import most_trainers

NOTEBOOK = """
import lightning as L, helpers
from lightning import Trainer as Fitter
def fit(lr):
    trainer = L.Trainer(logger=CSVLogger("logs"))
    trainer.fit(model); trainer.test(model)
    return trainer
def twice(): fit(1); fit(2)
def until_good(): return fit(1) or until_good()
class Own(L.Trainer): pass
class Experiment:
    def run(self): fit(1)
quick = functools.partial(L.Trainer, max_epochs=1)
trainer = fit(0)
"""


@pytest.mark.parametrize(
    ("cell", "most"),
    [
        ("trainer.test(model)", 0),
        ("done = fit(1); done.test(model)", 1),
        ("Fitter().fit(model); Own().fit(model)", 2),
        ("twice(); Experiment().run()", 3),
        ("helpers.twice()", 2),
        ("for lr in rates: print(lr)\nfit(1)", 1),
        ("for lr in rates: fit(lr)", math.inf),
        ("[fit(lr) for lr in rates]", math.inf),
        ("study.optimize(fit, 3)", math.inf),
        ("quick().fit(model)", math.inf),
        ("until_good()", math.inf),
        ("L.Fabric(); fit(1)", math.inf),
    ],
)
def test_most_trainers(cell, most):
    tree = ast.parse(cell)
    assert most_trainers(tree.body, [ast.parse(NOTEBOOK), tree]) == most
