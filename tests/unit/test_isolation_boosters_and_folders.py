"""What XGBoost keeps in a matrix, and what TensorBoard names a folder after."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gpucells.isolation import run_folders
from gpucells.isolation.boosters import Boosters
from gpucells.patching.patches import Patches


@pytest.fixture
def patches():
    yield (made := Patches())
    made.undo()


@pytest.mark.slow
def test_trainings_that_share_a_matrix_give_what_each_gives_alone(patches):
    xgb, np = pytest.importorskip("xgboost"), pytest.importorskip("numpy")
    rows, y = np.split(np.random.default_rng(0).random((1000, 9)), [8], axis=1)
    ways = [{"max_bin": 16}, {"max_bin": 64}, {"tree_method": "exact"}, {"tree_method": "approx"}, {}]
    Boosters(patches)

    def train(options, matrix):
        options = options | {"nthread": 1, "subsample": 0.5}
        return (
            xgb.train(options, matrix, 30, evals=[(matrix, "a")], verbose_eval=False).predict(matrix).tolist()
        )

    alone = [train(options, xgb.DMatrix(rows, y, nthread=1)) for options in ways]
    with ThreadPoolExecutor(len(ways)) as pool:
        together = list(pool.map(train, ways, [xgb.DMatrix(rows, y, nthread=1)] * len(ways)))

    assert [way for way, ours, plain in zip(ways, together, alone, strict=True) if ours != plain] == []


@pytest.mark.slow
def test_writers_that_start_in_one_second_get_folders_of_their_own(patches, monkeypatch, tmp_path):
    pytest.importorskip("tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    monkeypatch.chdir(tmp_path)
    with SummaryWriter(comment="lr") as plain:
        run_folders.keep_apart(patches)
        with SummaryWriter(comment="lr") as ours:
            assert ours.log_dir != plain.log_dir
            assert ours.log_dir.split("_", 2)[2] == plain.log_dir.split("_", 2)[2]
