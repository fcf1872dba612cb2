"""A worker sees modules as the kernel does, and what its task changes in them reaches the kernel."""

import itertools

import pytest
from harness.workers import finish, task

pytestmark = pytest.mark.xdist_group("workers")

SOURCE = """
import dataclasses, enum, functools, itertools, sqlite3, threading, typing
from os import environ
from random import shuffle
print('imported')
RATE, PARAMS, LAYERS, HISTORY, HOOK = 1, {'lr': 1}, [8], [], None
GUARDED, TICKS = {'lock': threading.Lock(), 'n': 0}, enumerate(range(3))
DATABASE = sqlite3.connect(':memory:')
_count, _mode, _options, _ready = 0, 'slow', {}, False
def bump():
    global _count
    _count += 1
    return _count
def set_mode(mode, **options):
    global _mode
    _mode = mode
    _options.update(options)
def start():
    global _ready
    _ready = bool(1)
def describe(params=PARAMS):
    return RATE, params, LAYERS, _mode, _options
def seen(item, items=[]):
    items.append(item)
    return items
def counted(function):
    calls = 0
    @functools.wraps(function)
    def wrapper():
        nonlocal calls
        calls += 1
        return function(), calls
    return wrapper
@counted
def answer():
    return 1
@functools.lru_cache
def load(name, size=1):
    print('loading')
    return [name] * size
class Colour(enum.Enum):
    RED = 1
class Pair(typing.NamedTuple):
    a: int
@dataclasses.dataclass
class Model:
    layers: list = dataclasses.field(default_factory=list)
    made, scale = 0, 1
    def __post_init__(self):
        Model.made += 1
    def run(self):
        return self.scale
    @functools.cached_property
    def size(self):
        return len(self.layers)
class Settings:
    def __init__(self):
        self.verbose, self._values = False, {}
    def put(self, key, value):
        self._values[key] = value
settings = Settings()
"""
_numbers = itertools.count()


@pytest.fixture
def kernel(worker_kernel):
    return worker_kernel


def module(kernel, tmp_path, kind="own"):
    """A new one for each use, since kernels and workers are shared."""
    folder = tmp_path / "site-packages" if kind == "library" else tmp_path
    folder.mkdir(exist_ok=True)
    path = folder / f"module{next(_numbers)}.py"
    path.write_text(SOURCE)
    kernel.run(f"import importlib, sys\nsys.path.append({str(folder)!r})\nimportlib.invalidate_caches()")
    return path


# A plain cell, a task, and a plain cell. `m` is the module, and NAME its name.
ANY_MODULE = {
    "data": ("m.RATE = 2; m.PARAMS['lr'] = 2; m.LAYERS = [8, 8]", "m.describe()", "m.describe()"),
    "alias": (
        "p = m.PARAMS; p['lr'] = 3",
        "p['new'] = 1\nm.PARAMS, p is m.PARAMS",
        "m.PARAMS, p is m.PARAMS",
    ),
    "setter": ("m.set_mode('fast', depth=2)", "m.describe()", "m.describe()"),
    "setter-given-an-object": ("m.set_mode(m.Pair(2))", "m.describe()", "m.describe()"),
    "instance": ("m.settings.verbose = True; m.settings.put('a', 1)", "vars(m.settings)", "vars(m.settings)"),
    "patched-function": (
        "old, extra = m.describe, 7\nm.describe = lambda: (old(), extra)",
        "m.describe()",
        "m.describe()",
    ),
    "patched-class": (
        "m.Model.scale = 5\nfor name in ['run']: setattr(m.Model, name, lambda self: -self.scale)",
        "m.Model().run()",
        "m.Model().run()",
    ),
    "imported-by-the-task": ("m.PARAMS['lr'] = 4; del m", "(lambda: __import__('NAME').describe())()", "0"),
    "changed-by-the-task": (
        "",
        "m.HISTORY.append(1); m.RATE = 9; m.set_mode('fast', a=1); m.bump()",
        "m.HISTORY, m.describe(), m.bump()",
    ),
    "patched-by-the-task": ("", "m.Model.run = lambda self: 'new'", "m.Model().run()"),
}
OWN_MODULE = {
    "functions-with-state": (
        "from NAME import answer, seen\nanswer(); seen(1)",
        "answer(), m.answer(), seen(2)",
        "answer(), seen(3)",
    ),
    "classes": (
        "one = m.Model([1])",
        "two = m.Model(); print(m.Model.made, one.size, m.Colour(1), m.Pair(1))",
        "m.Model.made, type(two) is m.Model, two",
    ),
    "memoised": (
        "m.load('a').append('more')",
        "m.load('a').append('again'); m.load('b', size=2)",
        "m.load('a'), m.load('b', size=2)",
    ),
    "what-each-process-has": (
        "m.GUARDED['n'] = 1; import os; os.environ['STAGE'] = 'NAME'[:6]",
        "with m.GUARDED['lock']: m.GUARDED['n'] += 1\nnext(m.TICKS), m.environ is os.environ",
        "m.GUARDED['n'], m.GUARDED['lock'].locked(), list(m.TICKS)",
    ),
    "deleted": ("del m.HOOK", "print(hasattr(m, 'HOOK')); del m.RATE", "hasattr(m, 'RATE')"),
    "edited-and-not-reloaded": (
        "from NAME import answer\ntext = open(m.__file__).read()\n"
        "_ = open(m.__file__, 'w').write(text.replace('return 1', 'return 22').replace('self.scale', '33'))",
        "answer(), m.Model().run()",
        "answer()",
    ),
    "reloaded": (
        "from NAME import answer, Model\nold, text = Model(), open(m.__file__).read()\n"
        "_ = open(m.__file__, 'w').write(text.replace('return 1', 'return 22').replace('self.scale', '33'))\n"
        "_ = importlib.reload(m)",
        "answer(), m.answer(), old.run(), m.Model().run(), type(old) is m.Model",
        "answer()",
    ),
    "first-imported-by-the-task": (
        None,
        "import NAME as m\nm.HISTORY.append(m.bump())",
        "m.HISTORY, m.bump()",
    ),
}
CASES = [(kind, name) for kind in ("own", "library") for name in ANY_MODULE] + [
    ("own", n) for n in OWN_MODULE
]


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_module_behaves_as_in_a_plain_run(kernel, tmp_path, kind, name):
    shown = []
    for in_worker in (False, True):
        stem = module(kernel, tmp_path, kind).stem
        before, body, after = (
            text and text.replace("NAME", stem) for text in (ANY_MODULE | OWN_MODULE)[name]
        )
        if before is not None:
            kernel.run(f"import {stem} as m\n{before}")
        cell = finish(kernel, body) if in_worker else kernel.run(body)
        assert not cell.error, cell.traceback
        # A library's own prints at import show again in each process.
        stdout = cell.stdout if kind == "own" else cell.stdout.replace("imported\n", "")
        shown.append((stdout, cell.result, kernel.run(after).text))
    assert shown[0] == shown[1]


def test_what_a_library_has_set_up_in_the_kernel_stays_there(kernel, tmp_path):
    kernel.run(f"import {module(kernel, tmp_path, 'library').stem} as m\nm.start()")
    assert finish(kernel, "vars(m)['_ready']").result == "False"


def test_patches_on_real_libraries_travel_and_are_taken_back(kernel):
    kernel.run("""
        import functools, math, numpy as np, pandas as pd, torch
        import torch.nn.functional as F
        saved = sqrt, relu, forward, sin = math.sqrt, F.relu, torch.nn.Identity.forward, np.sin
        scale = 10
        math.sqrt, F.relu = lambda x: sqrt(x) * scale, F.silu
        torch.nn.Identity.forward = lambda self, x: forward(self, x) + 1
        np.sin = functools.partial(sin, dtype='f4')
        pd.options.display.float_format = lambda x: 'float'
        torch.backends.mkldnn.enabled = False
    """)
    body = """
        x = torch.tensor(-99.0)
        print(math.sqrt(4), torch.nn.ReLU()(x), torch.nn.Identity()(x), np.sin(1.0).dtype, pd.Series([1.5]))
        print(torch.backends.mkldnn.enabled)
    """
    try:
        assert finish(kernel, body).text == (patched := kernel.run(body).text)
    finally:
        kernel.run("math.sqrt, F.relu, torch.nn.Identity.forward, np.sin = saved")
        kernel.run("pd.reset_option('display.float_format'); torch.backends.mkldnn.enabled = True")
    assert finish(kernel, body).text == kernel.run(body).text != patched


@pytest.mark.parametrize("kind", ["own", "library"])
def test_state_that_cannot_travel_is_named_when_it_is_used(kernel, tmp_path, kind):
    stem = module(kernel, tmp_path, kind).stem
    kernel.run(f"import {stem} as m\nm.HOOK = (n for n in range(3))")
    assert finish(kernel, "m.RATE").result == "1"
    assert f"`{stem}.HOOK` holds a generator, which cannot be sent" in finish(kernel, "next(m.HOOK)").error


def test_class_that_was_edited_beyond_repair_is_named(kernel, tmp_path):
    path = module(kernel, tmp_path)
    kernel.run(f"import {path.stem} as m")
    path.write_text(SOURCE.replace("RED = 1", "RED = 22"))
    assert (
        f"`{path.stem}.Colour` in the kernel is not what its file now" in finish(kernel, "m.Colour.RED").error
    )
    kernel.run("importlib.reload(m)")
    assert finish(kernel, "m.Colour.RED.value").result == "22"


def test_packages_and_imports_inside_functions(kernel, tmp_path):
    (package := tmp_path / "parcel").mkdir()
    (package / "__init__.py").write_text("")
    (package / "config.py").write_text("SIZES = [1]")
    (package / "run.py").write_text("def total():\n    from . import config\n    return sum(config.SIZES)")
    kernel.run(f"import sys\nsys.path.append({str(tmp_path)!r})\nimport parcel.config\ndel parcel")
    for expected in ("3", "5"):
        kernel.run("sys.modules['parcel.config'].SIZES.append(2)")
        assert finish(kernel, "from parcel.run import total\ntotal()").result == expected


def test_patch_that_a_module_makes_on_import_is_made_once(kernel, tmp_path):
    patch = "import math\nreal = math.cbrt\ndef doubled(x):\n    return 2 * real(x)\nmath.cbrt = doubled"
    (tmp_path / "patcher.py").write_text(patch)
    kernel.run(f"import math, sys\nsys.path.append({str(tmp_path)!r})\nimport patcher")
    assert [finish(kernel, "math.cbrt(8)").result for _ in range(2)] == ["4.0", "4.0"]
    kernel.run("math.cbrt = patcher.real")
    assert finish(kernel, "math.cbrt(8)").result == "2.0"


@pytest.mark.parametrize("change", ["m.RATE = 2", "m.LAYERS.append(2)"])
def test_module_is_sent_once_an_earlier_task_has_changed_it(kernel, tmp_path, change):
    kernel.run(f"import {module(kernel, tmp_path).stem} as m")
    kernel.run(task(f"meet()\n{change}", backend="thread"))
    cell = finish(kernel, "meet()\n2 in (m.RATE, *m.LAYERS)")
    assert (cell.result, cell.error) == ("True", "")


def test_environment_that_a_task_sets_reaches_the_kernel(kernel):
    finish(kernel, "import os\nos.environ['MADE_THERE'] = 'yes'")
    assert kernel.look("os.environ.pop('MADE_THERE')") == "yes"
