"""plotly's templates and seaborn's grids, used from several threads."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from gpucells.isolation import plots
from gpucells.patching.patches import Patches

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def guarded():
    plots.guard(patches := Patches())
    yield
    patches.undo()


def test_one_thread_at_a_time_reads_the_default_template(monkeypatch):
    px, pio = map(pytest.importorskip, ("plotly.express", "plotly.io"))
    px.line(y=[1])
    merge, entered, overlapped = pio.templates.merge_templates, threading.Event(), []

    def meanwhile(*templates):
        if threading.current_thread() is not threading.main_thread():
            entered.set()
        elif not overlapped:
            pool.submit(px.line, y=[2])
            overlapped.append(entered.wait(1))
        return merge(*templates)

    monkeypatch.setattr(pio.templates, "merge_templates", meanwhile)
    with ThreadPoolExecutor() as pool:
        px.line(y=[1])

    assert overlapped == [False] and entered.is_set()


def test_a_figure_keeps_its_layout_while_a_grid_is_being_made():
    sns, pd, matplotlib = map(pytest.importorskip, ("seaborn", "pandas", "matplotlib"))
    import matplotlib.pyplot as plt

    others = []

    class Meanwhile(plt.Figure):
        def __init__(self, *args, **kwargs):
            others.append(pool.submit(plt.Figure))
            wait(others, timeout=0.5)  # which it outlasts if it is held back
            super().__init__(*args, **kwargs)

    with matplotlib.rc_context({"backend": "agg", "figure.autolayout": True}), ThreadPoolExecutor() as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(plt, "figure", functools.partial(plt.figure, FigureClass=Meanwhile))
            plt.close(sns.FacetGrid(pd.DataFrame()).figure)

        assert others[0].result().get_tight_layout()
