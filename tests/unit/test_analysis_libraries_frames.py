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
    ],
)
def test_every_name_exists(package, elsewhere):
    pytest.importorskip(package)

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


def test_scipy(tmp_path):
    sparse = pytest.importorskip("scipy.sparse")

    def matrix():
        made = sparse.csr_matrix([[2.0, 0.0], [1.0, 3.0]])
        assert made.has_canonical_format  # which it remembers from now on
        return made

    data = {
        "line": lambda: np.array([3.0, 1.0, 2.0, 5.0]),
        "square": lambda: np.array([[2.0, 1.0], [1.0, 3.0]], order="F"),
        "matrix": matrix,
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


def test_images(tmp_path):
    images = pytest.importorskip("PIL.Image")
    images.new("L", (4, 4)).save(tmp_path / "image.png")
    data = {"image": lambda: images.new("L", (4, 4), 9), "pixels": lambda: np.zeros((4, 4), np.uint8)}
    trial = Trial(tmp_path, data)

    trial.functions("PIL.Image PIL.ImageOps", ["image()", "image(), (4, 4)", "pixels()", "'L', (2, 2)"])
    trial.methods("image()", ["", "0", "'L'", "(2, 2)", "(0, 0, 2, 2)", "(0, 0), 1", "'new.png'"])

    assert not trial.faults, "\n".join(trial.faults)
    assert len(trial.exercised) > 30
    with images.open(tmp_path / "image.png") as opened:
        assert next(catalog.types(type(opened))).kind is Kind.STATEFUL
