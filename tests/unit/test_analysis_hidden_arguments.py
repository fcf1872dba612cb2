"""Arguments that decide what a library call touches, picked by an index that is not known."""

import pytest
from harness.tracing import Tracing

PRELUDE = """
import numpy as np, pandas as pd
df, limit, total = pd.DataFrame({"v": [1.0, None]}), 0, np.zeros(2)
queries, named = ["v > 0", "v > @limit"], {"a": ("v > @limit",)}
sweep = [f"v > {n} * @limit" for n in range(50)]
harmless, options = [{"value": 0}, {"value": 1}], [{"value": 0}, {"value": 5, "inplace": True}]
many, targets = [*({"value": n} for n in range(200)), options[1]], [{}, {"out": total}]
"""


@pytest.fixture
def tracing(monkeypatch, tmp_path):
    made = Tracing(monkeypatch, tmp_path)
    made.run(PRELUDE)
    yield made
    made.close()


@pytest.mark.parametrize(
    "cell",
    [
        "df.query(queries[len(df) - 1])",
        "for each in queries: df.query(each)",
        "for each in sweep: df.query(each)",
        "df.query(named[df.columns[0]][0])",
        "df.query(f'{df.columns[0]} > @limit')",
        "df.eval('v + @limit', engine='python')",
    ],
)
def test_a_query_reads_the_variables_that_it_may_name(tracing, cell):
    claims = tracing.claims(cell)
    assert "limit" in claims.reads and not claims.alone


@pytest.mark.parametrize(
    "cell",
    [
        "df.query(open('filter').read())",
        "import json\ndf.dropna().query(expr=json.load(open('config.json'))['filter'])",
        "pd.read_csv('data.csv').query(' and '.join(['v > 0', 'v < @high']))",
        "import os\npd.eval(os.environ['FORMULA'])",
    ],
)
def test_a_query_whose_text_is_not_known_may_read_any_variable(tracing, cell):
    assert "pandas query" in tracing.claims(cell).alone


def test_another_librarys_query_is_not_taken_for_one(tracing):
    tracing.run("from scipy.spatial import KDTree\ntree = KDTree([[0.0]])")

    assert not tracing.claims("tree.query(df.values), KDTree(df.dropna()).query(total[:1])").alone


@pytest.mark.parametrize(
    ("cell", "changed"),
    [
        ("df.fillna(**options[len(df) - 1])", "df"),
        ("df.fillna(**many[len(df) - 3])", "df"),
        ("for each in [{'value': 0}, {'value': 1, 'inplace': True}]: df.fillna(**each)", "df"),
        ("np.add(1, 1, **targets[len(df) - 1])", "total"),
        ("df.fillna(**harmless[len(df) - 1])", None),
    ],
)
def test_spread_keywords_may_make_a_call_work_in_place(tracing, cell, changed):
    assert bool(tracing.conflicts(cell, f"print({changed or 'df'})")) == bool(changed)
