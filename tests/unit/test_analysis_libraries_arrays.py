"""The descriptions of torch, torchvision, numpy and CuPy say what those libraries do."""

import inspect
import itertools

import pytest
from harness.described import Trial, misspelt

from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import catalog
from gpucells.analysis.libraries.descriptions import read

np = pytest.importorskip("numpy")
torch = pytest.importorskip("torch")

_NUMBERS = np.array([[0.9, 0.2, 0.1], [0.2, 0.8, 0.3], [0.1, 0.3, 0.7]], dtype="float32")
_MAKERS = {
    "matrix": _NUMBERS.copy,
    "vector": lambda: np.array([0.5, 0.2, 0.3], dtype="float32"),
    "indices": lambda: np.array([2, 0, 1]),
    "cube": lambda: np.linspace(1, 0, 27, dtype="float32").reshape(3, 3, 3),
    "images": lambda: np.linspace(1, -1, 192, dtype="float32").reshape(1, 3, 8, 8),
}
ARRAYS = {"np": np, **_MAKERS}
TENSORS = {
    "np": np,
    "torch": torch,
    "nn": torch.nn,
    **{name: lambda make=make: torch.from_numpy(make()) for name, make in _MAKERS.items()},
}


def samples(text):
    return [each.strip() for each in text.split(";")]


# Arguments that leave nothing to do are those for which a library may return its input.
COMMON = samples(
    """; 1; 0, 1; (3, 3); matrix(); vector(); indices(); cube(); matrix(), 0; matrix(), 1; matrix(), 0, 1;
    matrix(), (3, 3); matrix(), matrix(); vector(), vector(); matrix(), indices(); [matrix()];
    matrix(), matrix(), matrix(); vector(), indices(), vector(); 'ij->ji', matrix()"""
)


def assert_described(trial, at_least):
    assert not trial.faults, "\n".join(trial.faults)
    assert len(trial.exercised) >= at_least


# Names that some supported version lacks, or that need another package.
ELSEWHERE = {
    "numpy": "*.in1d *.trapz *.itemset *.row_stack *.ptp",
    "torch": """*.has_names *.export_for_training *.const_data_ptr *.accelerator.Graph *.set_default_backend
        *.LinearCrossEntropyLoss *.linear_cross_entropy *.tensorboard* torch.jit.freeze torch.jit.load
        torch.jit.optimize_for_inference torch.jit.save torch.jit.script torch.jit.trace*""",
}


@pytest.mark.parametrize("package", ["numpy", "torch", "torchvision", "cupy"])
def test_every_name_exists(package):
    pytest.importorskip(package)
    assert not (lacking := misspelt(package, ELSEWHERE.get(package, ""))), " ".join(lacking)


def test_the_trial_finds_each_kind_of_false_description(tmp_path):
    (tmp_path / "false.toml").write_text(
        """package = "numpy"
        calls = [{of = "numpy", names = "fliplr fill_diagonal save load flipflop"},
                 {of = "numpy.random", names = "rand"}]"""
    )
    np.save(tmp_path / "a.npy", _NUMBERS)
    trial = Trial(tmp_path, ARRAYS)
    catalog.configure(added=[read(tmp_path / "false.toml")])
    try:
        trial.functions("numpy numpy.random", samples("; matrix(); matrix(), 0; 'a.npy'; 'b', matrix()"))
        assert misspelt("numpy") == ["numpy.flipflop"]
    finally:
        catalog.configure()
    assert trial.faults == [
        "numpy.fill_diagonal(matrix(), 0) changes its ndarray argument",
        "numpy.fliplr(matrix()) returns something that shares its ndarray argument",
        "numpy.load('a.npy') opens a file",
        "numpy.save('b', matrix()) writes a file",
        "numpy.random.rand() draws from numpy",
    ]


def test_numpy(tmp_path):
    trial = Trial(tmp_path, ARRAYS)
    more = samples("matrix(), 'f'; matrix(), copy=False; matrix(), copy=None; np.array([np.nan]), copy=False")
    trial.functions("numpy", COMMON + more, skip="show_config printoptions nan_to_num")
    trial.functions("numpy", more, only="nan_to_num")
    trial.functions("numpy.linalg numpy.fft numpy.lib.stride_tricks numpy.random numpy.ma", COMMON)
    trial.functions("numpy.polynomial numpy.polynomial.polynomial", COMMON)
    for receiver in samples("matrix(); indices(); np.add; np.random.default_rng(0)"):
        trial.methods(receiver, COMMON + samples("0; True; 'f', copy=False; 0, None, vector()"))
    assert_described(trial, 550)


def test_files(tmp_path):
    np.save(tmp_path / "a.npy", _NUMBERS)
    np.savetxt(tmp_path / "a.txt", _NUMBERS)
    torch.save(torch.ones(1), tmp_path / "a.pt")
    trial = Trial(tmp_path, TENSORS)
    paths = samples(
        "'a.npy'; 'a.txt'; 'a.pt'; 'b', np.ones(2); matrix(), 'b'; 'b', 'f', 'w+', 0, 1; 'b', True, 1"
    )
    trial.functions("numpy torch", paths, only="*load* save* *from* memmap")
    trial.methods("np.ones(2)", ["'b'"])
    assert_described(trial, 15)


def test_torch_functions(tmp_path):
    trial = Trial(tmp_path, TENSORS)
    more = samples(
        """matrix(), 0.5, False; matrix(), 0.5, True; np.ones(3, 'f'); 3, generator=torch.Generator();
        matrix(), vector(), vector(), vector(), vector(), True, 0.1, 0.1, False"""
    )
    trial.functions("torch", COMMON + more, skip="compile lobpcg GradScaler")
    trial.functions("torch.linalg torch.fft torch.special torch.nn.init torch.nn.utils.rnn", COMMON)
    assert_described(trial, 550)


def test_tensor_methods(tmp_path):
    trial = Trial(tmp_path, TENSORS)
    arguments = samples(
        "; 0; 1; 0, 1; (3, 3); matrix(); matrix(), matrix(); torch.float32; 0, indices(), matrix()"
    )
    trial.methods("matrix()", arguments)
    for receiver in samples("indices(); matrix().to_sparse()"):
        trial.methods(receiver, ["", "indices()"])
    assert_described(trial, 400)


def test_functional_layers(tmp_path):
    trial = Trial(tmp_path, TENSORS)
    more = samples(
        """images(); images(), 1; images(), 2, 2; images(), (0, 0); images(), 0.5, False;
        images(), inplace=True; images(), images(); images(), vector(), vector();
        cube(), 0.5, True, True; indices(), matrix(), max_norm=0.1; cube(), cube(), cube(), None, 0.5;
        images(), vector(), vector(), training=True"""
    )
    trial.functions("torch.nn.functional", COMMON + more, skip="has_torch_function")
    assert_described(trial, 100)


def layers(trial, module, sizes, options):
    """Expressions that make each class: with the first sizes that fit, and with each option that it has."""
    for name, cls in vars(eval(module, trial.namespace)).items():
        if inspect.isclass(cls) and name != "Transformer":  # which is large
            for option in ["", *options]:
                texts = (f"{module}.{name}({', '.join(filter(None, [size, option]))})" for size in sizes)
                yield from itertools.islice((text for text in texts if is_callable(trial, text)), 1)


def is_callable(trial, text):
    try:
        return callable(eval(text, trial.namespace))
    except Exception:
        return False


@pytest.mark.filterwarnings("ignore")
def test_layers(tmp_path):
    trial = Trial(tmp_path, TENSORS)
    sizes = samples("; 3; 3, 3; 3, 3, 1")
    trial.functions("torch.nn", [*sizes, "weight=vector()", "3, 3, _weight=matrix()"], skip="Transformer")
    inputs = samples("matrix(); images(); cube(); indices(); matrix(), matrix(); cube(), cube(), cube()")
    options = samples("inplace=True; max_norm=0.1; dropout=0.5; padding=0")
    for layer in [*layers(trial, "nn", sizes, options), "nn.Unflatten(0, (3, 1))", "nn.Upsample(8)"]:
        if "Norm" not in layer:  # any use of a module with buffers changes it while it trains
            trial.methods(layer, inputs, only="forward")
        if any(word in layer for word in ("Norm", "Dropout", "dropout", "RReLU")):
            trial.methods(f"{layer}.eval()", inputs, only="forward")
    assert_described(trial, 240)


def test_modules_optimizers_data_and_distributions(tmp_path):
    def optimizer():
        weight = torch.ones(3, requires_grad=True)
        weight.sum().backward()
        return torch.optim.SGD([weight], lr=0.1)

    trial = Trial(tmp_path, {**TENSORS, "optimizer": optimizer, "data": torch.utils.data})
    arguments = samples(
        """; 0; False; torch.float64; 'a', vector(); 'a', nn.ReLU(); nn.ReLU(); [nn.ReLU()]; print; '0';
        {'weight': matrix(), 'bias': vector()}; {'weight': matrix(), 'bias': vector()}, assign=True"""
    )
    for receiver in samples(
        "nn.Linear(3, 3); nn.Sequential(nn.BatchNorm1d(3)); nn.ModuleDict({'0': nn.ReLU()})"
    ):
        # A generator keeps whatever it is given for a flag.
        trial.methods(receiver, arguments, skip="compile forward *parameters *buffers *modules *state_dict*")
        trial.methods(receiver, ["", "{}"], only="state_dict")
        trial.methods(receiver, [""], only="*parameters *buffers *modules")
        trial.methods(receiver, arguments[-2:], only="load_state_dict")
    trial.functions(
        "torch.nn.utils torch.nn.utils.prune", samples("nn.Linear(3, 3); nn.Linear(3, 3), 'weight', 1")
    )
    trial.functions("torch.optim", ["[nn.Parameter(matrix())]"])
    trial.functions("torch.optim.lr_scheduler", ["optimizer()", "optimizer(), 1"])
    trial.methods("optimizer()", ["", "{'params': [vector()]}"])
    trial.functions("torch.utils.data", samples("matrix(); [matrix()]; matrix(), [1, 2]; vector(), 2"))
    trial.functions("torch.distributions", samples("vector(); vector(), vector(); vector(), matrix()"))
    for receiver in samples(
        "torch.distributions.Normal(vector(), 1); torch.distributions.Gamma(vector(), 1)"
    ):
        trial.methods(receiver, ["", "(3,)", "vector()"])
    trial.functions(
        "torch.func torch.autograd.functional",
        samples("torch.sin, vector(); torch.t, (matrix(),), (matrix(),); nn.Flatten(), {}, matrix()"),
    )
    assert_described(trial, 130)


@pytest.mark.filterwarnings("ignore")
def test_torchvision(tmp_path):
    torchvision = pytest.importorskip("torchvision")
    from torchvision.transforms import v2

    def image():
        return TENSORS["images"]()[0].abs()

    def pixels():
        return (image() * 255).byte()

    (tmp_path / "cat").mkdir()
    torchvision.utils.save_image(image(), tmp_path / "cat/a.png")
    modules = {"v1": torchvision.transforms, "v2": v2, "ops": torchvision.ops}
    trial = Trial(tmp_path, {**TENSORS, **modules, "image": image, "pixels": pixels})
    trial.functions(
        """torchvision.transforms.functional torchvision.transforms.v2.functional torchvision.utils
        torchvision.ops""",
        samples(
            """image(); pixels(); image(), 1; image(), [8, 8]; image(), 0, 0, 8, 8; image(), [0.5], [2], True;
            torch.eye(4); torch.eye(4), torch.eye(4); images(), 0.5, 'row'; image(), 'b.png'"""
        ),
    )
    trial.functions(
        "torchvision.io", samples("'cat/a.png'; pixels(); pixels(), 'b.png'; 'b', pixels().ravel()")
    )
    trial.functions("torchvision.datasets", ["'.'"], only="ImageFolder")
    trial.functions("torchvision.models", [""], only="squeezenet1_1")
    sizes = samples("; 8; 3; [0.5], [2]; torch.float32; 0.5, 'row'; [nn.Identity()]")
    for module in modules:
        for layer in layers(trial, module, sizes, samples("p=0.0; p=1.0; inplace=True; p=1.0, inplace=True")):
            name = "forward" if isinstance(eval(layer, trial.namespace), torch.nn.Module) else "__call__"
            trial.methods(layer, ["image()", "pixels()"], only=name)
    assert_described(trial, 170)


def test_cupy_is_described_as_numpy_is():
    """CuPy computes nothing without a GPU, so it borrows the checks of the library that it copies."""

    def effects(calls):
        always = [call for call in calls if not call.when]
        keys = ("changes", "reads", "writes", "draws", "seeds")
        return {key for key in keys for call in always if getattr(call, key)} | {
            "view" for call in always if call.returns in ("view", "same")
        }

    ours, theirs = catalog.description("cupy").owners, catalog.description("numpy").owners
    compared, different = 0, set()
    for owner, members in ours.items():
        twin = theirs.get(owner.replace("cupy", "numpy"))
        for name in members.named.keys() & twin.named.keys() if twin else ():
            compared += 1
            if effects(members.named[name]) != effects(twin.named[name]):
                different.add(f"{owner}.{name}")
    assert compared > 250
    assert different == {"cupy.around", "cupy.round", "cupy.ndarray.round"}  # which always run a kernel


def test_a_function_is_described_alike_under_each_of_its_names():
    """`from torch import x` gives the object, which is looked up under the first name that it has."""
    different = set()
    for package in ("numpy", "torch"):
        for owner, members in catalog.description(package).owners.items():
            for name in members.named if inspect.ismodule(names.resolve(owner)) else ():
                callee = catalog.function(f"{owner}.{name}")
                if callee.thing is not names.MISSING:
                    other = catalog.function(catalog.name_of(callee.thing, owner))
                    if set(other.calls) != set(callee.calls):
                        different.add(f"{callee.name} {other.name}")
    assert not different
