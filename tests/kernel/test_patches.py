"""The table of patches is complete, its probes hold, its fallbacks work, and unloading undoes it."""

import ast
import importlib.metadata
import platform
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness.machines import marks, stand_in
from packaging.requirements import Requirement

from gpucells.patching import table
from gpucells.patching.patches import Patches
from gpucells.patching.rows import each_name
from gpucells.patching.table import ROWS

SOURCE = Path(table.__file__).parents[1]
PAGE = Path(__file__).parents[2] / "docs" / "patches.md"
COLUMNS = "| For | Changes | Also uses | If the probe fails | Undone |\n|---|---|---|---|---|\n"
LOAD, UNLOAD = "%load_ext gpucells", "%unload_ext gpucells"

# ---- The source and the docs

# Public in spite of the underscore, gpucells' own, or no attribute at all.
NOT_PRIVATE = """
    _exit _fields _make _replace _binds _cell_line _compute _ns _raw _ALLOC_FAILED _frozen_importlib
    _fused_sdp_choice _nested_tensor_softmax_with_shape _run_ _evaluate_""".split()


@pytest.fixture(scope="module")
def nodes():
    trees = {str(path.relative_to(SOURCE)): ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
    return [(file, node) for file, tree in trees.items() for node in ast.walk(tree)]


def test_every_replaced_attribute_is_in_the_table(nodes):
    listed = {path.rpartition(".")[2] for row in ROWS.values() for _, path in each_name(row.replaces)}
    listed |= {name for row in ROWS.values() for name in re.findall(r"`(\w+)`", row.also)}
    replaced = {
        (file, node.args[1].value)
        for file, node in nodes
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
        if node.func.attr in ("set", "wrap")
        and len(node.args) == 3
        and isinstance(node.args[1], ast.Constant)
    }

    assert ("isolation/forking.py", "fork") in replaced
    assert {(file, name) for file, name in replaced if name not in listed} == set()


def test_every_private_name_is_in_the_table(nodes):
    used, own, in_texts = set(), set(NOT_PRIVATE), set()
    for file, node in nodes:
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()) | ast.FunctionDef(name):
                own.add(name)
            case ast.Attribute(ast.Name("self")):
                pass
            case ast.JoinedStr(parts):
                in_texts.update(parts)
            case ast.Attribute(_, name) | ast.Constant(str(name)) if node not in in_texts:
                if re.fullmatch(r"_[A-Za-z]\w*", name):
                    used.add((file, name))
    known = own | set(re.findall(r"\w+", Path(table.__file__).read_text()))

    assert ("tensors/proxies.py", "_swap_tensor_impl") in used
    assert {(file, name) for file, name in used if name not in known} == set()


def _listing(names):
    return "<br>".join(
        f"`{root.strip('<>')}`: " + ", ".join(f"`{path}`" for path in paths.split())
        for root, paths in names.items()
    )


def _line(row):
    changes = "<br>".join(filter(None, [_listing(row.replaces), row.also]))
    why = f"{row.why} (`{row.versions}`)" if row.versions else row.why
    cells = why, changes, _listing(row.needs), row.fallback or "Required", row.undo if changes else ""
    return f"| {' | '.join(cells)} |\n"


def test_the_docs_list_the_table(tmp_path):
    page = PAGE.read_text().partition("\n## ")[0]
    for heading, text in re.findall(r"# ---- (.*)\n((?:(?!# ---- ).*\n)*)", Path(table.__file__).read_text()):
        page += f"\n## {heading}\n\n{COLUMNS}"
        page += "".join(_line(ROWS[name]) for name in re.findall(r"(\w+) = Row\(", text))
    (made := tmp_path / PAGE.name).write_text(page)

    assert PAGE.read_text() == page, f"after a change to the table: cp {made} {PAGE}"


def test_patches_over_one_another_are_undone_in_any_order():
    owner, lasting, passing = SimpleNamespace(call=len), Patches(), Patches()
    lasting.wrap(owner, "call", lambda call, text: call(text) + 1)
    passing.wrap(owner, "call", lambda call, text: call(text) * 2)

    lasting.undo()
    assert owner.call is not len
    passing.undo()
    assert owner.call is len


# ---- A kernel with all the libraries in it


def in_kernel(test):
    for mark in (*marks(stand_in()), pytest.mark.slow):
        test = mark(test)
    return test


def is_meant_for_here(row):
    if not row.versions:
        return True
    wanted = Requirement(row.versions)
    is_python = wanted.name == "python"
    version = platform.python_version() if is_python else importlib.metadata.version(wanted.name)
    return wanted.specifier.contains(version, prereleases=True)


@pytest.fixture(scope="module")
def libraries(kernels):
    with kernels.lend(stand_in(), fresh=True) as kernel:
        kernel.run(f"{UNLOAD}\nimport patch_probes as probes")
        kernel.absent = kernel.look("sorted(probes.import_libraries())")
        kernel.run("import gpucells, os, random, signal, subprocess, warnings, cupy, numpy, torch")
        kernel.run("GROUP = os.getpgrp()")
        kernel.run("import matplotlib.pyplot as plt; plt.close(plt.figure()); probes.objects();")
        # Once beforehand, so that what libraries set up at their first use is not taken for a patch.
        kernel.run(LOAD)
        kernel.run("%%gputask --cache --wait\nx = torch.ones(1, device='cuda')")
        kernel.run(UNLOAD)
        kernel.problems = kernel.look("{name: probes.why_not(name) for name in probes.table.ROWS}")
        kernel.look("bool(probes.before())")
        yield kernel


@in_kernel
@pytest.mark.parametrize("name", ROWS)
def test_the_probe_holds(libraries, name):
    if name in libraries.absent:
        pytest.skip("its library is not installed")
    if not is_meant_for_here(ROWS[name]):
        pytest.skip(f"it is for {ROWS[name].versions}")
    assert libraries.problems[name] is None


# Made only in a terminal, for a page, during an `await`, or as a fallback.
NOT_MADE_HERE = {"TERMINAL_PRINTS", "LAB_REPLAY", "EVENT_LOOP", "FOLDERS", "MATHTEXT"}


@in_kernel
def test_patches_are_listed_look_like_the_originals_and_are_undone(load_without):
    kernel = load_without([])
    kernel.run("%%gputask --cache\ny = torch.ones(1, device='cuda'); gate()")
    kernel.until_reached()
    try:
        patched = kernel.look("list(filter(probes.replaced_for, probes.table.ROWS))")
        unlisted, unlike = kernel.look("probes.before().unlisted(), probes.before().unlike()")
    finally:
        kernel.gates.open()
    kernel.run(UNLOAD)

    expected = {name for name, row in ROWS.items() if row.replaces and is_meant_for_here(row)}
    problems = [
        *(f"not in the table: {each}" for each in unlisted),
        *(f"unlike the original: {each}" for each in unlike),
        *(f"not undone: {each}" for each in kernel.look("probes.before().left()")),
        *(f"not made: {each}" for each in expected - NOT_MADE_HERE - {*kernel.absent, *patched}),
    ]
    assert not problems, "\n".join(problems)


# ---- Fallbacks

SEEDED = "{0}(3); a = {1}; {0}(3); assert a == {1}"
PLOT = "plt.figure().text(0, 0, '$x^2$'); plt.savefig(os.devnull, format='png'); plt.close()"
COMPILE = "assert torch.compile(lambda: torch.rand(1) < 2, backend='eager')()"
JOBLIB = "import joblib; assert joblib.Parallel(2, temp_folder='.')([joblib.delayed(abs)(-1)]) == [1]"
HUGGING_FACE = "import tokenizers, transformers as t"
WORDS = "tokenizers.Tokenizer(tokenizers.models.BPE({'a': 0}, [], unk_token='a'))"
TOKENIZER = f"{HUGGING_FACE}; words = t.TokenizersBackend(tokenizer_object={WORDS})"
ALLOCATE = "x = torch.empty(2**20, device='cuda'); torch.cuda.synchronize()"

# What a task does without the row. It must succeed, and show the word if it has it.
WITHOUT = {
    "CELL_NUMBERS": "def f(): print('shown')\nf()",
    "LATE_OUTPUT": "display('shown')",
    "LATE_PRINTS": "print('shown')",
    "PRINT_BUFFERS": "print('shown')",
    "PRINT_LOCK": "print('shown')",
    "KERNEL_PROMPTS": "try: input()\nexcept NotImplementedError: print('shown')",  # ipykernel's refusal
    "IDLE_STOP": "assert get_ipython().kernel.saved_sigint_handler == signal.SIG_IGN",
    "MESSAGE_DATES": "print('shown')",
    "AUTORELOAD": "print('shown')",
    "ACCELERATE_STATE": "import accelerate; assert accelerate.Accelerator(cpu=True).num_processes == 1",
    "LOG_VERSIONS": "from lightning.pytorch.loggers import CSVLogger; assert CSVLogger('a').version == 0",
    "PL_LOG_VERSIONS": "from pytorch_lightning.loggers import CSVLogger; assert CSVLogger('a').version == 0",
    "FORK": "subprocess.run('true', check=True)",
    "CHILD_PROCESSES": "with subprocess.Popen('cat', stdin=-1) as p: assert os.getpgid(p.pid) == GROUP",
    "SIGNALS": "try: probes.set_a_handler()\nexcept ValueError: print('shown')",
    "SUSPENDING": "assert not probes.can_suspend()",
    "FOLDER_ENTRIES": "assert os.scandir.__wrapped__ and not hasattr(os.DirEntry.stat, '__wrapped__')",
    "PYTHON_GENERATOR": SEEDED.format("random.seed", "random.random()"),
    "BOUND_METHODS": SEEDED.format("random.seed", "random.randint(0, 10**9)"),
    "NUMPY_GENERATOR": SEEDED.format("numpy.random.seed", "numpy.random.rand()"),
    "SCIPY_GENERATOR": "import scipy.stats; scipy.stats.uniform.rvs()",
    "CUPY_GENERATOR": "cupy.random.seed(3); assert cupy.random.random_sample(2).shape == (2,)",
    "TORCH_GENERATORS": SEEDED.format("torch.manual_seed", "torch.rand(1)"),
    "QUICK_DROPOUT": SEEDED.format("torch.manual_seed", "torch.nn.Dropout()(torch.ones(64)).tolist()"),
    "UNTRACED_DRAWS": COMPILE,
    "IMPORT_LOCKS": "assert not probes.holds_up_import_by(0)",
    "LOADER_WORKERS": "assert len(list(torch.utils.data.DataLoader([1, 2], num_workers=1))) == 2",
    "UNCOMPILED_WRAPPERS": COMPILE,
    "COMPILER_LOCK": "with torch.autocast('cpu'): assert (torch.eye(1) @ torch.eye(1)).dtype.itemsize == 2",
    "FX_PATCHER": "assert torch.fx.symbolic_trace(torch.nn.ReLU())(torch.ones(1)) == 1",
    "FX_FLAG": COMPILE,
    "COMPILED_OBJECTS": COMPILE,
    "FAKE_DEVICE": COMPILE,
    "GRAPH_TREES": COMPILE,
    "GRAPH_ENDS": "torch.cuda.CUDAGraph().reset()",
    "CALL_COUNT": COMPILE,
    "TASK_TREES": COMPILE,
    "DEVICE_WAITS": ALLOCATE,
    "SIDE_STREAMS": f"with torch.cuda.stream(torch.cuda.Stream()): {ALLOCATE}",
    "CONTEXTS": ALLOCATE,
    "GRADIENT_WARNING": "assert torch._C._warn_on_accumulate_grad_stream_mismatch()",
    "ALLOCATOR_LOG": f"{ALLOCATE}; assert not torch._C._cuda_isHistoryEnabled()",
    "OUT_OF_MEMORY": "probes.readings.when_torch_runs_out(probes.before().left)",
    "SPILLING": "for on in (True, False): get_ipython().magics_manager.registry['GPUCells'].spill = on",
    "STREAM_WORKSPACES": "assert not probes.workspaces.are_released_by_stream()",
    "ALL_WORKSPACES": "probes.workspaces.release_all()",
    "FIGURES": PLOT,
    "DRAWING": PLOT,
    "MATHTEXT_CACHE": f"{PLOT}; assert probes.replaced_for('MATHTEXT')",
    "BACKEND_START": PLOT,
    "PLOTLY_TEMPLATES": "import plotly.express as px; assert px.line(y=[1]).data",
    "SEABORN_GRIDS": "import pandas, seaborn; seaborn.FacetGrid(pandas.DataFrame()); plt.close()",
    "TQDM_BARS": "import tqdm; assert list(tqdm.trange(1)) == [0]",
    "RICH_DISPLAYS": "import rich.progress; assert list(rich.progress.track([0])) == [0]",
    "SVM_SOLVERS": "from sklearn.svm import SVC; assert SVC().fit([[0], [1]], [0, 1]).predict([[1]]) == 1",
    "BLAS_LIMIT": "from sklearn.cluster import KMeans; assert KMeans(1).fit([[0], [2]]).inertia_ == 2",
    "JOBLIB_POOLS": JOBLIB,
    "JOBLIB_WORKERS": JOBLIB,
    "XGBOOST_CACHES": "import xgboost as xgb; assert xgb.train({}, xgb.DMatrix([[0]], [1]), 1).get_dump()",
    "LIGHTNING_SEEDS": "import lightning; assert lightning.seed_everything(3) == 3",
    "LIGHTNING_MEMORY": "import lightning; lightning.pytorch.accelerators.CUDAAccelerator().teardown()",
    "SUMMARY_FOLDERS": "from torch.utils.tensorboard import SummaryWriter; SummaryWriter().close()",
    "INDEX_TABLES": "import pandas; assert pandas.Index(['a', 'b']).get_loc('b') == 1",
    "LAZY_MODULES": "from transformers import GPT2Config",
    "MODEL_LOADING": f"{HUGGING_FACE}; t.GPT2Model(t.GPT2Config(n_embd=2, n_layer=1, n_head=1))",
    "TOKENIZER_CALLS": f"{TOKENIZER}; assert words('ab').input_ids == [0, 0]",
    "FAST_TOKENIZER_CALLS": f"{TOKENIZER}; assert words.tokenize('a') == ['a']",
    "TOKENIZER_HASHES": "import datasets; assert datasets.fingerprint.Hasher.hash(1)",
    "PANDAS_OPTIONS": "pass",
}
CACHED = {"FOLDER_ENTRIES", "PANDAS_OPTIONS"}
# Loading takes a while, so the probes fail together unless one would hide what another does.
GROUPS = [
    *([name] for name, row in ROWS.items() if re.search("blocks|foreground", row.fallback or "")),
    ["PANDAS_OPTIONS", "JOBLIB_WORKERS", "LOADER_WORKERS", "SCIPY_GENERATOR", "CALL_COUNT"],
]
GROUPS.append([name for name, row in ROWS.items() if row.fallback and not any(name in g for g in GROUPS)])


@pytest.fixture(scope="module")
def load_without(libraries):
    failing = None

    def load(names):
        nonlocal failing
        if names != failing or not names:
            failing = names
            libraries.run(f"{UNLOAD}\nprobes.fail_probes({names})\n{LOAD}")
        return libraries

    return load


@in_kernel
@pytest.mark.parametrize("name", [name for group in GROUPS for name in group])
def test_the_fallback_works(load_without, name):
    kernel, fallback = load_without(next(group for group in GROUPS if name in group)), ROWS[name].fallback
    if name in kernel.absent:
        pytest.skip("its library is not installed")
    if name == "CALL_COUNT" and kernel.look("bool(__import__('torch').__version__ < '2.14')"):
        pytest.skip("only TASK_TREES asks it, which needs torch 2.14")
    options = "--cache --wait" if name in CACHED else "" if "blocks" in fallback else "--wait"
    left_alone = "" if name in CACHED else f"assert not probes.replaced_for({name!r})"
    source = f"%%gputask it {options}\n{WITHOUT[name]}\n{left_alone}"
    if name == "SCIPY_GENERATOR":  # without a seed there is no sequence to break
        kernel.run("__import__('numpy').random.seed(0)")

    cell = kernel.submit(source, allow_stdin=name != "KERNEL_PROMPTS")

    if name == "SCIPY_GENERATOR":
        assert "random generator of `numpy` was used directly" in cell.error
    else:
        assert kernel.state("it") == "done", cell.text
    assert kernel.look(f"{name!r} in probes.asked"), "the code does not ask this row"
    assert ("shown" in WITHOUT[name]) == ("shown" in cell.text)
    assert ("foreground" in fallback) == ("cannot give it a generator" in kernel.run("%gpuwhy it").stdout)
    assert (name == "PANDAS_OPTIONS") == ("this release of pandas cannot be read" in cell.text)
