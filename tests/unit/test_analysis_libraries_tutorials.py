"""Cells as the tutorials of scipy, polars, PIL, seaborn, plotly, rich and joblib write them."""

import re

import pytest
from harness.tracing import Tracing

pytestmark = pytest.mark.slow

PRELUDE = """
import io, joblib, numpy as np, pandas as pd, polars as pl, rich, seaborn as sns
import plotly.express as px, plotly.graph_objects as go, plotly.io as pio, polars.selectors as cs
import matplotlib.pyplot as plt
from joblib import Memory, Parallel, delayed
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps
from plotly.graph_objects import Scatter
from plotly.io import templates
from plotly.subplots import make_subplots
from rich.console import Console
from rich.panel import Panel
from rich.progress import BarColumn, Progress, track
from rich.table import Table
from scipy import integrate, interpolate, ndimage, optimize, sparse, stats
from scipy.sparse.linalg import spsolve
from scipy.stats import norm

x, grid = np.linspace(0, 1, 9), np.eye(4)
frozen, spline = norm(0, 1), interpolate.CubicSpline(x, x)
df = pl.DataFrame({"a": [1, 2], "b": ["x", "y"]})
df.write_csv("data.csv")
query, doubled = pl.scan_csv("data.csv"), pl.col("a") * 2
tips = pd.DataFrame({"a": [1, 2], "b": [3, 4]})
image, font = Image.new("RGB", (8, 8)), ImageFont.load_default()
image.save("a.png")
opened = Image.open("a.png")
figure, template, facets = go.Figure(), pio.templates["none"], sns.FacetGrid(tips)
plt.close("all")
console, recorder, text = Console(), Console(record=True), io.StringIO()
to_text = Console(file=text)
memory = Memory("cache", verbose=0)
def square(v): return v * v
cached, same_folder = memory.cache(square), Memory("cache").cache(lambda v: v)
elsewhere, trace = Memory("other").cache(lambda v: v), {"type": "bar"}
"""

# `N` is another digit in each of the two cells.
SIDE_BY_SIDE = [
    "r = optimize.minimize(lambda v, t: ((v - t) ** 2).sum(), x, args=(x,)); print(r.x - x, r.fun)",
    "p, cov = optimize.curve_fit(lambda t, a: a * t, x, x); np.sqrt(np.diag(cov))",
    "s = integrate.solve_ivp(lambda t, y: -y, (0, 1), x, dense_output=True); s.sol(x).T; s.y[0] - x",
    "integrate.quad(np.sin, 0, N); interpolate.interp1d(x, x)(x); spline(x)",
    "norm.pdf(x); frozen.cdf(x); stats.t(3).ppf(0.9); norm.fit(x); stats.norm.rvs(size=3, random_state=N)",
    "stats.gaussian_kde(x)(x); stats.ttest_ind(x, x).pvalue; stats.multivariate_normal(x).pdf(x)",
    "ndimage.gaussian_filter(grid, N); ndimage.label(grid > 0)",
    "A = sparse.eye(9).tocsr(); spsolve(A, A @ x)",
    "df.filter(pl.col('a') > N).group_by('b').agg(pl.col('a').mean().alias('m'), pl.len()).sort('b')",
    "df.with_columns(c=pl.when(pl.col('a') > 1).then(1).otherwise(0), d=pl.col('a') * pl.col('a'))",
    "df.select(cs.numeric(), pl.col('b').str.to_uppercase(), doubled.cast(pl.Float32)).to_numpy().sum()",
    "query.filter(pl.col('a') > N).collect(); df.lazy().head().collect(); df.sample(1, seed=N)",
    "pl.read_csv('data.csv').join(df, on='a').write_parquet('N.parquet'); df['a'].sum()",
    "image.resize((4, 4), Image.Resampling.LANCZOS).filter(ImageFilter.BLUR).save('N.png')",
    "with Image.open('a.png') as im: np.asarray(ImageOps.flip(im.convert('L')))",
    "c = ImageEnhance.Contrast(image).enhance(2); ImageDraw.Draw(c).text((0, 0), 'a', font=font)",
    "r, g, b = image.split(); Image.merge('RGB', (b, g, r.point(lambda v: v * N)))",
    "ax = sns.histplot(tips, x='a', palette=sns.color_palette('deep')); ax.set_title('a'); plt.show()",
    "g = sns.relplot(tips, x='a', y='b'); g.set_xlabels('a'); g.figure.suptitle('a'); g.savefig('N.png')",
    "g = sns.FacetGrid(tips); g.map(sns.scatterplot, 'a', 'b'); g.add_legend(); g.set_titles()",
    "f = px.scatter(tips, x='a', y='b', template='none'); f.update_layout(title='a'); f.show()",
    "f = go.Figure(go.Bar(y=x)); f.add_trace(Scatter(y=x)); f.layout.width = 90; f.write_html('N.html')",
    "f = make_subplots(1, 2); f.add_scatter(y=x, row=1, col=1).update_xaxes(dtick=1); f.data[0].name = 'a'",
    "px.line(df, y='a', color_discrete_sequence=px.colors.qualitative.Set1, template=template)",
    "rich.print(Panel('a'), x); console.log('a'); console.rule(); Console().print(tips)",
    "t = Table(title='a'); t.add_column('b'); t.add_row('c'); console.print(t)",
    "for v in track(x): print(v)",
    "with Progress(BarColumn(), console=console) as p: job = p.add_task('a'); p.update(job, advance=1)",
    "Parallel(n_jobs=2)(delayed(square)(v) for v in x)",
    "with joblib.parallel_config('threading'), Parallel(2) as pool: pool(delayed(np.sqrt)(v) for v in x)",
    "joblib.dump(x, 'N.pkl'); joblib.load('N.pkl')",
    "m = Memory('cacheN')\n@m.cache\ndef f(v): return v + 1\nf(x)",
]

IN_TURN = [
    ("ndimage.sobel(grid, 0, grid)", "grid.sum()"),
    ("optimize.minimize(lambda v: grid.fill(0), x)", "grid.sum()"),
    ("frozen.rvs()", "frozen.rvs()"),
    ("df.extend(df)", "df.head()"),
    ("df.head().write_csv('data.csv')", "query.collect()"),
    ("df.select(pl.col('a').map_elements(lambda v: grid.fill(v)))", "grid.sum()"),
    ("pl.set_random_seed(0)", "df.sample(1)"),
    ("pl.Config.set_tbl_rows(2)", "print(df)"),
    ("opened.resize((2, 2))", "opened.rotate(1)"),
    ("opened.resize((2, 2))", "image.copy().save('a.png')"),
    ("ImageDraw.Draw(image).line((0, 0, 1, 1))", "image.copy()"),
    ("sns.set_theme()", "plt.plot(x)"),
    ("with sns.axes_style('dark'): pass", "plt.plot(x)"),
    ("with sns.color_palette('deep'): pass", "plt.plot(x)"),
    ("import seaborn.objects as so; so.Plot(tips).show()", "tips.plot()"),
    ("facets.ax.set_title('a')", "facets.savefig('b.png')"),
    ("pio.templates.default = 'ggplot2'", "px.line(y=x)"),
    ("templates.default = 'ggplot2'", "px.line(y=x)"),
    ("pio.renderers.default = 'json'", "px.line(y=x).show()"),
    ("px.defaults.width = 9", "px.line(y=x)"),
    ("template.layout.width = 90", "px.line(y=x)"),
    ("pio.templates['plotly'].layout.update(width=90)", "px.line(y=x)"),
    ("go.Figure([trace])", "go.Figure().add_trace(trace)"),
    ("figure.add_bar(y=x)", "figure.show()"),
    ("recorder.print('a')", "recorder.export_text()"),
    ("to_text.print('a')", "text.getvalue()"),
    ("joblib.dump(x, 'a.pkl')", "joblib.load('a.pkl')"),
    ("Parallel(prefer='threads')(delayed(grid.fill)(v) for v in x)", "grid.sum()"),
    ("cached(1)", "same_folder(1)"),
    ("cached(1)", "Memory('cache').clear()"),
]


@pytest.fixture(scope="module")
def tracing(tmp_path_factory):
    for package in ("joblib", "PIL", "plotly", "polars", "rich", "scipy", "seaborn"):
        pytest.importorskip(package)
    with pytest.MonkeyPatch.context() as monkeypatch:
        tracing = Tracing(monkeypatch, tmp_path_factory.mktemp("tutorials"))
        tracing.run(PRELUDE)
        yield tracing
        tracing.run("opened.close()")


def conflicts(tracing, first, second):
    """A kernel gives each task its own figures."""
    return [each for each in tracing.conflicts(first, second) if each != "PYPLOT"]


@pytest.mark.parametrize("cell", SIDE_BY_SIDE)
def test_independent_cells_overlap(tracing, cell):
    first, second = (re.sub(r"(?<=cache)N|\bN\b", digit, cell) for digit in "12")

    assert conflicts(tracing, first, second) == []
    assert not tracing.claims(first).undescribed


def test_caches_in_two_folders_overlap(tracing):
    assert conflicts(tracing, "cached(1)", "elsewhere(1)") == []


@pytest.mark.parametrize(("first", "second"), IN_TURN)
def test_dependent_cells_are_ordered(tracing, first, second):
    assert conflicts(tracing, first, second)
