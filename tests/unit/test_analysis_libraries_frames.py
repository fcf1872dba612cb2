"""The descriptions of pandas, matplotlib, scikit-learn and their neighbours, against the libraries."""

import contextlib
import inspect
import warnings

import pytest
from harness.described import Trial, misspelt

from gpucells.analysis.libraries.catalog import catalog
from gpucells.model.objects import Kind

np = pytest.importorskip("numpy")


def lacking_everywhere(package, elsewhere=""):
    """An entry may list several owners, of which one has the name."""
    description = catalog.description(package)
    lacking = set(misspelt(package, elsewhere))
    present = {
        name
        for owner, members in description.owners.items()
        for name in (*members.named, *(text for text, _ in members.patterns))
        if not {owner, f"{owner}.{name}"} & lacking
    }
    return sorted(
        name for name in lacking if name in description.owners or name.rpartition(".")[2] not in present
    )


@pytest.mark.parametrize(
    ("package", "elsewhere"),
    [
        ("pandas", "*.applymap *.applymap_index *.col *.to_typst *.isascii *.swapaxes"),
        ("matplotlib", "*.tostring_rgb *.ScalarMappable *.Animation"),
        ("mpl_toolkits", ""),
        ("matplotlib_inline", ""),
        ("sklearn", "*.Halving* *.IterativeImputer"),
        ("scipy", ""),
        ("PIL", ""),
        ("joblib", ""),
        ("polars", ""),
        ("pyarrow", ""),
        ("h5py", ""),
        ("seaborn", ""),
        ("plotly", ""),
        ("rich", ""),
    ],
)
def test_every_name_exists(package, elsewhere):
    pytest.importorskip(package)
    if package == "plotly":
        from plotly.graph_objs.layout import Template  # noqa: F401  # these define their classes
        from plotly.io import renderers  # noqa: F401

    assert " ".join(lacking_everywhere(package, elsewhere)) == ""


class FrameTrial(Trial):
    """Under copy-on-write, frames share memory but not changes. Indexes never change."""

    def _reach(self, root):
        import pandas as pd

        if int(pd.__version__.partition(".")[0]) >= 3 and isinstance(root, pd.DataFrame | pd.Series):
            if any(block.refs.has_reference() for block in root._mgr.blocks):
                return {id(root): root}, []
        return super()._reach(root)


def test_pandas(tmp_path):
    pd = pytest.importorskip("pandas")
    days = pd.date_range("2020-01-01", periods=4)
    data = {
        "pd": pd,
        "array": lambda: np.array([3.0, 1.0, 2.0, 1.0]),
        "frame": lambda: pd.DataFrame(np.arange(8.0).reshape(4, 2), columns=["a", "b"], copy=True),
        "series": lambda: pd.Series([3.0, 1.0, 2.0, 1.0], name="a"),
        "dated": lambda: pd.Series([3.0, 1.0, 2.0, 1.0], index=days),
        "texts": lambda: pd.Series(["a b", "c"]),
        "days": days,
    }
    data["frame"]().to_csv(tmp_path / "data.csv")
    data["frame"]().to_pickle(tmp_path / "data.pkl")
    trial = FrameTrial(tmp_path, data, immutable=[pd.Index])
    simple = ["", "1", "'a'", "float", "abs", "0, 3"]
    others = ["series()", "{'a': 'c'}", "'data.csv'", "1, 'c', 0", "slice(2)", "[0, 1]"]
    plots = "plot hist boxplot"

    trial.functions(
        "pandas pandas.api.types",
        ["array()", "series()", "frame()", "[frame()]", "frame(), frame()", "array(), 2", "'data.csv'"],
        skip="read_html read_xml",
    )
    trial.functions("pandas", ["'data.pkl'", "frame(), 'new.pkl'"], only="*_pickle")
    for receiver in ("frame()", "series()"):
        trial.methods(receiver, simple + others, skip=f"{plots} to_html to_latex")
    trial.methods("frame()", ["frame()"], skip=f"{plots} replace")
    trial.methods("frame()", ["deep=False"], only="copy")
    trial.methods("dated()", ["'D'", "'UTC'", "days[1]"], only="as* resample t[oz]_[pl]*")
    for receiver in ("frame().groupby('a')", "series().rolling(2)", "dated().resample('2D')"):
        trial.methods(receiver, ["", "1", "'sum'"], skip=plots)
    trial.methods("texts().str", ["", "'a'", "1"])
    trial.methods("pd.Index([2, 1])", ["", "1", "[1]"])

    assert not trial.faults, "\n".join(trial.faults)
    assert len(trial.exercised) > 400


def test_matplotlib(tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    from matplotlib.figure import Figure

    shared = Figure(figsize=(1, 1)).subplots()
    data = {
        "Figure": Figure,
        "line": lambda: np.array([1.0, 2.0, 3.0]),
        "grid": lambda: np.eye(3),
        "viridis": matplotlib.colormaps["viridis"].copy,
    }
    trial = Trial(tmp_path, data)
    trial.functions("matplotlib.colors matplotlib.dates", ["line()", "grid()", "'red'"])
    trial.functions("matplotlib.image", ["'image.png', grid()"])
    trial.methods("viridis()", ["line()", "'red'"], only="set_* __call__")
    trial.methods("Figure((1, 1))", ["'image.png'"], only="savefig")
    assert not trial.faults, "\n".join(trial.faults)
    assert len(trial.exercised) > 25

    # Axes take too long to make anew for each call.
    drawn, generator = set(), np.random.get_state()[1:3]
    for name in dir(shared):
        if name.startswith(("_", "set", "get")) or name in ("cla", "clear", "remove"):
            continue
        for given in ([data["line"](), data["line"]()], [data["grid"]()]):
            before = [each.copy() for each in given]
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                getattr(shared, name)(*given)
                drawn.add(name)
            assert all(map(np.array_equal, given, before)), name
    assert all(catalog.method(type(shared), name).calls for name in drawn)
    assert all(map(np.array_equal, np.random.get_state()[1:3], generator))
    assert len(drawn) > 30


def _learning_data():
    generator = np.random.default_rng(0)
    features, labels = generator.random((24, 3)), np.arange(24) % 2
    return {"X": features.copy, "y": labels.copy}


def test_estimators(tmp_path):
    pytest.importorskip("sklearn")
    from sklearn.tree import DecisionTreeClassifier
    from sklearn.utils import all_estimators

    quick = {"n_estimators": 2, "max_iter": 2, "cv": 2, "perplexity": 2, "n_components": 2, "alphas": 2}
    classes = dict(all_estimators())
    del classes["TSNE"]  # it cannot be made quick

    def make(name, **options):
        parameters = inspect.signature(classes[name]).parameters
        if "estimator" in parameters:
            options["estimator"] = DecisionTreeClassifier()
        return classes[name](**{key: value for key, value in (quick | options).items() if key in parameters})

    data = _learning_data()
    trial = Trial(tmp_path, data | {"make": make})
    for name, cls in classes.items():
        parameters = inspect.signature(cls).parameters
        options = ["random_state=0"] + [f"{key}=False" for key in parameters if key.startswith("copy")]
        for option in options:
            with contextlib.suppress(TypeError):  # it needs more arguments
                method = "fit_transform" if hasattr(cls, "fit_transform") else "fit"
                trial.methods(f"make({name!r}, {option})", ["X(), y()"], only=method)
    for name in (
        "StandardScaler",
        "PCA",
        "KMeans",
        "LogisticRegression",
        "GaussianMixture",
        "DummyClassifier",
    ):
        trial.methods(f"make({name!r}).fit(X(), y())", ["", "X()", "X(), y()", "X(), copy=False"])

    assert not trial.faults, "\n".join(trial.faults)
    assert len(trial.exercised) > 150


def test_functions_of_sklearn(tmp_path):
    pytest.importorskip("sklearn")
    from sklearn import model_selection, naive_bayes

    trial = Trial(tmp_path, _learning_data() | {"splits": model_selection, "Bayes": naive_bayes.GaussianNB})
    trial.functions(
        "sklearn.metrics sklearn.metrics.pairwise sklearn.preprocessing sklearn.utils "
        "sklearn.feature_selection",
        ["X()", "y(), y()", "X(), y()", "X(), copy=False"],
    )
    trial.functions(
        "sklearn.model_selection",
        ["X(), y()", "X(), shuffle=False", "X(), random_state=0", "Bayes(), X(), y(), cv=2"],
        skip="permutation_test_score",
    )
    trial.functions("sklearn.datasets", ["", "random_state=0"], only="make_* load_iris")

    assert not trial.faults, "\n".join(trial.faults)
    assert len(trial.exercised) > 130


def _canonical(rows):
    made = pytest.importorskip("scipy.sparse").csr_matrix(rows)
    assert made.has_canonical_format  # which it remembers from now on
    return made


def test_scipy(tmp_path):
    pytest.importorskip("scipy")
    data = {
        "line": lambda: np.array([3.0, 1.0, 2.0, 5.0]),
        "square": lambda: np.array([[2.0, 1.0], [1.0, 3.0]], order="F"),
        "matrix": lambda: _canonical([[2.0, 0.0], [1.0, 3.0]]),
    }
    trial = Trial(tmp_path, data)

    trial.functions(
        "scipy.linalg scipy.fft scipy.signal scipy.stats scipy.spatial.distance scipy.io",
        ["line()", "square()", "line(), line()", "square(), square()", "'file', square()"],
    )
    trial.functions("scipy.sparse", ["square()", "matrix()", "[matrix()]", "'file', matrix()"])
    trial.functions("scipy.special", ["line()", "line(), line()"], only="e[rx]* *softmax log*")
    trial.methods("matrix()", ["", "0", "matrix()", "(1, 4)", "float"])

    assert not trial.faults, "\n".join(trial.faults)
    assert len(trial.exercised) > 130


def test_scipys_algorithms(tmp_path):
    stats = pytest.importorskip("scipy.stats")
    from scipy import interpolate

    data = {
        "np": np,
        "stats": stats,
        "interpolate": interpolate,
        "line": lambda: np.array([1.0, 2.0, 3.0, 5.0, 6.0]),
        "square": lambda: np.array([[2.0, 1.0], [1.0, 3.0]]),
        "points": lambda: np.array([[0.0, 0.0], [1.0, 0.1], [0.2, 1.0], [1.5, 1.0], [0.5, 0.4]]),
        "matrix": lambda: _canonical(np.diag([1.0, 2, 3, 4, 5])),
        "cost": lambda x: np.sum((x - 1) ** 2),
    }
    trial = Trial(tmp_path, data)
    bounded = ["cost, [(0, 2)]", "cost, [(0, 2)], seed=0"]

    trial.functions(
        "scipy.optimize",
        ["cost, line()", "np.sin, 3, 4", "lambda x, a: a * x, line(), line()", "square()", "line(), line()"],
        skip="basinhopping brute",
    )
    trial.functions("scipy.optimize", bounded, only="differential_evolution")
    trial.functions(
        "scipy.integrate",
        ["np.sin, 0, 1", "line()", "lambda t, y: -y, (0, 1), line()", "lambda y, t: -y, line(), line()"],
    )
    trial.functions("scipy.interpolate", ["line(), line()", "points(), line()", "points(), line(), points()"])
    trial.methods("interpolate.CubicSpline(line(), line())", ["", "line()"], only="__call__ *derivative")
    outputs = ["square(), 1, output=square()", "square(), output=square()", "square(), 0, square()"]
    trial.functions("scipy.ndimage", ["square()", "square(), 1", "square(), square()", *outputs])
    trial.functions(
        "scipy.spatial scipy.cluster.hierarchy scipy.cluster.vq",
        ["points()", "points(), 2", "points(), 2, seed=0", "points(), points()"],
        skip="*_plot_2d dendrogram",
    )
    trial.functions(
        "scipy.sparse.linalg scipy.sparse.csgraph", ["matrix()", "matrix(), line()", "matrix(), 2"]
    )
    trial.functions("scipy.sparse", ["2, 2, 0.5", "2, 2, 0.5, random_state=0"], only="rand*")
    for receiver in ("stats.norm(0, 1)", "stats.poisson(2)", "stats.gaussian_kde(line())"):
        trial.methods(receiver, ["", "line()", "random_state=0"])
    for receiver in ("stats.norm", "stats.multivariate_normal"):
        # Unseeded, `rvs` would seem to change them, as they hold the global generator.
        trial.methods(receiver, ["np.zeros(2)", "np.zeros(2), np.zeros(2)"], skip="rvs")
        trial.methods(receiver, ["np.zeros(2), random_state=0"], only="rvs")

    assert not trial.faults, "\n".join(trial.faults)
    assert len(trial.exercised) > 130


def test_images(tmp_path):
    images = pytest.importorskip("PIL.Image")
    images.new("L", (4, 4)).save(tmp_path / "image.png")
    data = {"image": lambda: images.new("L", (4, 4), 9), "pixels": lambda: np.zeros((4, 4), np.uint8)}
    trial = Trial(tmp_path, data)

    trial.functions(
        "PIL.Image PIL.ImageOps PIL.ImageChops PIL.ImageEnhance PIL.ImageStat PIL.ImageDraw",
        ["image()", "image(), (4, 4)", "pixels()", "'L', (2, 2)", "image(), image()", "image(), 1"],
    )
    trial.functions("PIL.Image", ["'image.png'"], only="open")
    trial.methods("image()", ["", "0", "'L'", "(2, 2)", "(0, 0, 2, 2)", "(0, 0), 1", "'new.png'"])

    assert not trial.faults, "\n".join(trial.faults)
    assert len(trial.exercised) > 60
    with images.open(tmp_path / "image.png") as opened:
        assert catalog.types(type(opened))[0].kind is Kind.STATEFUL


def test_polars(tmp_path):
    pl = pytest.importorskip("polars")
    data = {
        "pl": pl,
        "array": lambda: np.array([3, 1, 2]),
        "frame": lambda: pl.DataFrame({"a": [3, 1, 2], "b": [1.0, 2.0, 3.0]}),
        "series": lambda: pl.Series("c", [3, 1, 2]),
    }
    data["frame"]().write_csv(tmp_path / "data.csv")
    trial = Trial(tmp_path, data)
    simple = ["", "1", "'a'", "0, 1", "in_place=True", "frame()", "series()", "[series()], in_place=True"]
    others = ["frame(), in_place=True", "0, series()", "series() > 1, 0", "'new.csv'"]

    trial.functions(
        "polars", ["'a'", "array()", "[frame()]", "{'a': array()}", "'data.csv'"], skip="read_excel"
    )
    for receiver in ("frame()", "series()"):
        trial.methods(receiver, simple + others, skip="rolling_*")  # which panic at some of these
    for receiver in ("pl.col('a')", "frame().lazy()", "frame().group_by('a')", "pl.Series(['a']).str"):
        trial.methods(receiver, ["", "'a'"])

    assert not trial.faults, "\n".join(trial.faults)
    assert len(trial.exercised) > 500


def test_pyarrow_h5py_and_joblib(tmp_path):
    pa, h5py, joblib = map(pytest.importorskip, ("pyarrow", "h5py", "joblib"))
    data = {"pa": pa, "joblib": joblib, "array": lambda: np.array([2, 0, 1])}
    data["table"] = lambda: pa.table({"a": [2, 0, 1]})
    joblib.dump([1], tmp_path / "a.pkl")
    h5py.File(tmp_path / "a.h5", "w").close()
    trial = Trial(tmp_path, data)

    trial.functions("pyarrow", ["array()", "{'a': array()}", "[array()]", "[table()]"])
    for receiver in ("table()", "table()['a']", "pa.array(array())"):
        trial.methods(receiver, ["", "0", "'a'", "['a']", "[0]"])
    trial.functions("pyarrow.parquet", ["table(), 'b'"])
    trial.functions("h5py", ["'a.h5'", "'b.h5', 'w'"])
    trial.functions("joblib", ["", "'a.pkl'", "array(), 'b.pkl'"], skip="Memory Parallel")
    trial.functions("joblib", ["'cache'"], only="Memory")
    trial.methods("joblib.Parallel()", ["[joblib.delayed(len)(array())]"], only="__call__")

    assert not trial.faults, "\n".join(trial.faults)
    assert len(trial.exercised) > 30


@pytest.mark.slow
def test_seaborn():
    """Figures take too long to make anew for each sample, so each function gets one call."""
    sns, pd, matplotlib = map(pytest.importorskip, ("seaborn", "pandas", "matplotlib"))
    import matplotlib.pyplot as plt

    frame = pd.DataFrame({"x": [1.0, 1, 2, 2, 3, 3], "y": [1.0, 3, 2, 5, 4, 7]})
    original, tried = frame.copy(), 0
    with matplotlib.rc_context({"backend": "agg", "figure.figsize": (2, 2)}):
        plt.close(plt.figure())
        settings = dict(matplotlib.rcParams)
        for name in dir(sns):
            calls = catalog.function(f"seaborn.{name}").calls
            if not any(call.pyplot for call in calls):
                continue
            parameters = inspect.signature(getattr(sns, name)).parameters
            if "data" not in parameters:
                continue
            columns = {key: key for key in ("x", "y") if key in parameters}
            if name in ("countplot", "ecdfplot", "kdeplot"):
                del columns["y"]
            before = np.random.get_state()[1:3]
            with warnings.catch_warnings(action="ignore"):
                getattr(sns, name)(frame, **columns)
            drew = not all(map(np.array_equal, np.random.get_state()[1:3], before))
            plt.close("all")
            tried += 1
            assert drew == any(call.draws and not call.when for call in calls), name
            assert frame.equals(original) and dict(matplotlib.rcParams) == settings, name
    assert tried > 20


def test_plotly(tmp_path):
    go, validators = map(pytest.importorskip, ("plotly.graph_objects", "_plotly_utils.basevalidators"))
    data = {
        "go": go,
        "line": lambda: np.array([3.0, 1.0, 2.0]),
        "figure": lambda: go.Figure(go.Scatter(y=[1, 2]), {"template": "none"}),
    }
    data["figure"]().write_json(tmp_path / "a.json")
    trial = Trial(tmp_path, data, immutable=[validators.BaseValidator])

    trial.functions(
        "plotly.express",
        ["x=line(), y=line(), template='none'", "[line()], template='none'"],
        only="bar box histogram imshow line scatter strip",
    )
    trial.functions(
        "plotly.graph_objects", ["x=line()", "{'type': 'bar', 'y': line()}"], only="Bar Figure H* Scatter"
    )
    trial.functions("plotly.io", ["figure(), 'b.json'", "'a.json'"], only="*_json")
    trial.methods(
        "figure()",
        ["", "go.Bar(y=line())", "{'title': 'a'}", "y=line()"],
        only="add_bar add_trace* update* to_dict to_json",
    )
    trial.methods("figure()", ["'b', include_plotlyjs=False"], only="write_html")

    assert not trial.faults, "\n".join(trial.faults)
    assert len(trial.exercised) > 25


def test_rich(tmp_path):
    pytest.importorskip("rich")
    from rich import console, progress, table, text, tree

    data = {"Console": console.Console, "Progress": progress.Progress, "Table": table.Table}
    trial = Trial(tmp_path, data | {"Text": text.Text, "Tree": tree.Tree}, immutable=[console.Console])
    given = ["", "'a'", "[[1]]", "Text('a')"]

    trial.functions(
        "rich rich.pretty rich.progress rich.table rich.text rich.panel rich.tree rich.markdown", given
    )
    for receiver in ("Table()", "Text('b')", "Tree('b')", "Console(record=True)"):
        trial.methods(receiver, given)
    trial.methods("Progress(disable=True)", given)

    assert not trial.faults, "\n".join(trial.faults)
    assert len(trial.exercised) > 45
