"""`--cache` hits when nothing has changed, misses when anything has, and gives what a run gives."""

import os
import tempfile
import textwrap

import pytest
from harness.cases import visible
from harness.kernel import Kernel
from harness.machines import CPU, marks, stand_in

pytestmark = pytest.mark.xdist_group("cache")
IMPORTS = "import gpucells, os, pathlib, random, numpy as np, pandas as pd, torch"


@pytest.fixture
def kernel(worker_kernel, tmp_path):
    worker_kernel.run(f"{IMPORTS}\nos.environ['GPUCELLS_CACHE_DIR'] = {str(tmp_path / 'store')!r}")
    return worker_kernel


def run(kernel, body, options=""):
    """The cell, with whether it was a hit."""
    cell = kernel.run(f"%%gputask job --cache {options}\n{textwrap.dedent(body).strip()}")
    kernel.run("%gpuwait")
    cell.hit, cell.why = kernel.look("gpucells.task('job').cached, gpucells.task('job').why")
    return cell


def store_then_hit(kernel, body, options=""):
    first = run(kernel, body, options)
    assert not first.hit and "gpucells:" not in first.stderr, first.why
    second = run(kernel, body, options)
    assert second.hit, second.why
    return first, second


MODULE = "pathlib.Path('{0}.py').write_text({1!r}); __import__('importlib').invalidate_caches()\n"
FILES = "os.mkdir('ck'); [(open(f'ck/{n}', 'w').close(), os.utime(f'ck/{n}', (1, 1))) for n in 'ab']"

# What comes before the task, its body, a change, and what %gpuwhy then blames.
CHANGES = {
    "number": ("n = 1", "y = n", "n = 1.0", "`n`"),
    "hidden-from-the-version-counter": ("x = torch.zeros(9999)", "y = x.sum()", "x.data[77] = 1", "`x`"),
    "dtype": ("x = torch.zeros(2)", "y = x + 1", "x = x.view(torch.int32)", "`x`"),
    "strides": ("x = np.arange(4).reshape(2, 2)", "y = x[0, 1]", "x = x.T", "`x`"),
    "aliasing": ("a, b = [], []", "y = a is b", "b = a", "`b`"),
    "shared-memory": ("a, b = np.ones(2), np.ones(2)", "y = np.shares_memory(a, b)", "b = a[:]", "`b`"),
    "frame": ("df = pd.DataFrame({'s': ['a'], 'n': [1]})", "y = df.s[0]", "df.loc[0, 's'] = 'b'", "`df`"),
    "set": ("tags = {'a', 'b'}", "y = sorted(tags)", "tags.add('c')", "`tags`"),
    "sparse": ("x = torch.eye(2).to_sparse()", "y = x.to_dense()", "x = x * 2", "`x`"),
    "weights": ("m = torch.nn.Linear(1, 1)", "y = m(torch.ones(1))", "m.bias.data += 1", "`m`"),
    "eval-mode": ("m = torch.nn.Identity()", "y = m.training", "m.eval()", "`m`"),
    "function-of-a-function": (
        "def f(): return g()\ndef g(): return 1",
        "y = f()",
        "def g(): return 2",
        "`g`",
    ),
    "global-of-a-function": ("k = 1\ndef f(): return [k for _ in 'a']", "y = f()", "k = 2", "`k`"),
    "default": ("def f(a=1): return a", "y = f()", "def f(a=2): return a", "`f`"),
    "closure": ("make = lambda k: lambda: k\nf = make(1)", "y = f()", "f = make(2)", "`f`"),
    "decorated": (
        "@torch.no_grad()\ndef f(): return 1",
        "y = f()",
        "@torch.no_grad()\ndef f(): return 2",
        "`f`",
    ),
    "method-of-a-base": (
        "class A:\n    def f(self): return 1\nclass B(A): pass\nb = B()",
        "y = b.f()",
        "A.f = lambda self: 2",
        "`b`",
    ),
    "dataclass": (
        "import dataclasses\n@dataclasses.dataclass\nclass C:\n    n: int = 1\nc = C()",
        "y = c.n",
        "c.n = 2",
        "`c`",
    ),
    "class-of-what-it-unpickles": (
        "import pickle\nclass A:\n    def f(self): return 1\nblob = pickle.dumps(A())",
        "y = pickle.loads(blob).f()",
        "A.f = lambda self: 2",
        "`A`",
    ),
    "new-variable": ("pass", "y = round(1.5)", "round = int", "`round`"),
    "own-module": (
        MODULE.format("mine", "RATE = 1\ndef f(): return RATE") + "import mine",
        "y = mine.f()",
        "mine.RATE = 2",
        "`mine`",
    ),
    "own-module-imported-by-a-function": (
        MODULE.format("lazy", "def f(): return 1") + "def g():\n    import lazy\n    return lazy.f()",
        "y = g()",
        "__import__('lazy').f = lambda: 2",
        "`g`",
    ),
    "file": (
        "pathlib.Path('a.csv').write_text('n\\n1')",
        "y = int(pd.read_csv('a.csv').n[0])",
        "then = os.stat('a.csv'); pathlib.Path('a.csv').write_text('n\\n2')\n"
        "os.utime('a.csv', ns=(then.st_atime_ns, then.st_mtime_ns))",
        "a.csv",
    ),
    "file-with-a-computed-name": (
        "pathlib.Path('ab').write_text('1')",
        "y = open('ba'[::-1]).read()",
        "pathlib.Path('ab').write_text('2')",
        "ab",
    ),
    "file-that-appears": ("pass", "y = os.path.exists('flag')", "pathlib.Path('flag').touch()", "flag"),
    "file-in-a-folder": (
        "os.mkdir('in'); root = pathlib.Path('in')",
        "y = os.path.exists(root / 'ba'[::-1])",
        "(root / 'ab').touch()",
        "in",
    ),
    "listing": ("pass", "y = 'ba'[::-1] in os.listdir()", "pathlib.Path('ab').touch()", "the list of files"),
    "environment": (
        "os.environ['STAGE'] = 'a'",
        "y = os.getenv('STAGE')",
        "os.environ['STAGE'] = 'b'",
        "STAGE",
    ),
    "environment-by-a-computed-name": (
        "defaults = {'EPOCHS': '5'}; os.environ.pop('EPOCHS', None)",
        "y = {k: os.environ.get(k, v) for k, v in defaults.items()}",
        "os.environ['EPOCHS'] = '2'",
        "EPOCHS",
    ),
    "whole-environment": (
        "os.environ.pop('APP_NEW', None)",
        "y = [k for k in os.environ if k.startswith('APP_')]",
        "os.environ['APP_NEW'] = '2'",
        "the set of environment variables",
    ),
    "newest-file": (
        f"import glob; {FILES}",
        "y = max(glob.glob('ck/*'), key=os.path.getmtime)",
        "os.utime('ck/a', (9, 9))",
        "the time of ck/a",
    ),
    "time-through-pathlib": (
        FILES,
        "found = [p.stat() for p in pathlib.Path('ck').iterdir()]\ny = max(s[8] for s in found)",
        "os.utime('ck/a', (9, 9))",
        "the time of ck/a",
    ),
    "time-of-an-entry": (
        FILES,
        "y = [entry.stat().st_mtime for entry in os.scandir('ck')]",
        "os.utime('ck/a', (9, 9))",
        "the time of ck/a",
    ),
    "size": (
        "pathlib.Path('ab').touch()",
        "y = os.path.getsize('ba'[::-1])",
        "pathlib.Path('ab').write_text('2')",
        "the size of ab",
    ),
    "computed-file-that-appears": ("pass", "y = os.path.isfile('ba'[::-1])", "open('ab', 'w').close()", "ab"),
    "link": (
        f"{FILES}; os.symlink('ck/a', 'ab')",
        "y = os.readlink('ba'[::-1])",
        "os.remove('ab'); os.symlink('ck/b', 'ab')",
        "ab",
    ),
    "own-module-by-a-computed-name": (
        MODULE.format("ab", "RATE = 1") + "from importlib import import_module",
        "y = import_module('ba'[::-1]).RATE",
        "import_module('ab').RATE = 2",
        "the module ab",
    ),
    "pandas-option": (
        "df = pd.DataFrame({'n': [0.123]}); pd.options.display.float_format = lambda v: f'{v:.1f}'",
        "y = str(df)",
        "pd.options.display.float_format = lambda v: f'{v:.2f}'",
        "a setting of pandas",
    ),
    "numpy-formatter": (
        "x = np.ones(1)",
        "y = str(x)",
        "np.set_printoptions(formatter={'float': '{:.2f}'.format})",
        "a setting of numpy",
    ),
    "grad-mode": (
        "pass",
        "y = torch.ones(1, requires_grad=True).exp().requires_grad",
        "torch.set_grad_enabled(False)",
        "a setting of torch",
    ),
    "global-that-is-not-rebound": (
        "k = 1\ndef f(): return k",
        "if os.sep == 'no':\n    k = 5\n    f()\ny = 0",
        "k = 2",
        "`k`",
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_change_is_a_miss(kernel, name, tmp_path):
    setup, body, change, blamed = CHANGES[name]
    (tmp_path / "store").mkdir()
    kernel.run(setup)
    store_then_hit(kernel, body)
    kernel.run(change)
    after = run(kernel, body)
    kernel.run("torch.set_grad_enabled(True); pd.reset_option('display.float_format'); np.set_printoptions()")
    assert not after.hit
    assert blamed in after.why.partition("in spite of --cache")[2]


def test_comments_and_unrelated_variables_do_not_count(kernel):
    kernel.run("def f(x):\n    return x + 1\nother, loss = 1, 5")
    assert not run(kernel, "for i in range(3): loss = f(i)\ny = loss").hit
    kernel.run("\n\ndef f(x):  # moved\n    return (x+1)\nother, loss = 2, 6")
    assert run(kernel, "# a note\nfor i in range(3):\n    loss = f(i)\ny = loss").hit
    assert kernel.look("y, loss, i") == (3, 3, 2)


def test_a_file_that_is_written_again_counts_by_its_contents(kernel):
    write = "pathlib.Path('a.csv').write_text('n\\n1');"
    body = "y = pathlib.Path('a.csv').exists() and len(pd.read_csv('a.csv'))"
    kernel.run(write)
    assert not run(kernel, body).hit
    kernel.run(write)
    assert run(kernel, body).hit


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="there is no shared-memory folder")
def test_a_file_in_shared_memory_counts(kernel):
    with tempfile.NamedTemporaryFile(dir="/dev/shm", buffering=0) as file:
        body = f"y = open({file.name[::-1]!r}[::-1]).read()"
        store_then_hit(kernel, body)
        file.write(b"new")
        assert not run(kernel, body).hit and kernel.look("y") == "new"


def test_what_a_worker_looks_at_counts(kernel, tmp_path):
    (tmp_path / "ab").touch()
    body = "y = os.path.getmtime('ba'[::-1]), os.getenv('REKROW'[::-1])"
    store_then_hit(kernel, body, "--backend process")
    for change in ("os.utime('ab', (1, 1))", "os.environ['WORKER'] = 'a'"):
        kernel.run(change)
        assert not run(kernel, body, "--backend process").hit
    assert kernel.look("y") == (1, "a")


def test_watching_changes_nothing_and_is_undone(kernel, tmp_path):
    (tmp_path / "a").touch()
    os.utime(tmp_path / "a", (1, 1))
    kernel.run("import pickle, shutil\nstat = os.stat")
    kernel.run("%%gputask job --cache\nwhile not os.path.exists('go'): pass")
    kernel.until(lambda: kernel.look("os.stat is not stat"), "the watch")
    kernel.run("class Tools: stat = os.stat\nshutil.copy2('a', 'b', follow_symlinks=False)")
    assert kernel.look("Tools().stat('b').st_mtime, pickle.loads(pickle.dumps(os.stat)) is os.stat") == (
        1,
        True,
    )
    (tmp_path / "go").touch()
    kernel.run("%gpuwait")
    assert kernel.look("os.stat is stat")


def test_a_setting_inside_any_library_counts(kernel, tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    (site / "knobs.py").write_text("_digits, OPTIONS = 1, {'a': 1}\ndef f(): return _digits, OPTIONS['a']")
    kernel.run(f"import sys; sys.path.append({str(site)!r}); import knobs")
    store_then_hit(kernel, "y = knobs.f()")
    for change, blamed in (("_digits = 2", "knobs._digits"), ("OPTIONS['a'] = 2", "knobs.")):
        kernel.run(f"knobs.{change}")
        assert f"because {blamed}" in run(kernel, "y = knobs.f()").why
    assert kernel.look("y") == (2, 2)
    kernel.run("sys.path.pop()")


def test_upgraded_library_is_a_miss(kernel, tmp_path):
    site = tmp_path / "site-packages"
    (record := site / "tiny-1.dist-info").mkdir(parents=True)
    (site / "tiny.py").write_text("def f(): return 1")
    (record / "top_level.txt").write_text("tiny")
    (record / "METADATA").write_text("Name: tiny\nVersion: 1")
    kernel.run(f"import sys; sys.path.append({str(site)!r}); import tiny")
    store_then_hit(kernel, "y = tiny.f()")
    (record / "METADATA").write_text("Name: tiny\nVersion: 2")
    record.rename(site / "tiny-2.dist-info")
    assert "the version of tiny differs" in run(kernel, "y = tiny.f()").why
    kernel.run("sys.path.pop()")


def test_it_waits_for_the_task_that_makes_its_input(kernel):
    kernel.run("x = [1]")
    store_then_hit(kernel, "y = sum(x)")
    kernel.run("%%gputask\ngate(); x.append(2)")
    kernel.run("%%gputask job --cache\ny = sum(x)")
    kernel.until_reached()
    kernel.gates.open()
    kernel.run("assert y == 3")


# Random numbers

DRAW = "print(random.random(), np.random.rand(), torch.rand(1).item())"


def seeded(seed):
    return f"random.seed({seed}); np.random.seed({seed}); torch.manual_seed({seed});"


@pytest.mark.parametrize("backend", ["thread", "process"])
@pytest.mark.parametrize("rng", ["split", "exact"])
@pytest.mark.parametrize("seeds_itself", [False, True])
def test_later_cells_draw_the_same_after_a_hit(kernel, rng, seeds_itself, backend):
    kernel.run(f"%config GPUCells.rng = {rng!r}")
    body, shown = f"{seeded(7) * seeds_itself}\n{DRAW}", []
    for seed in (1, 1, 2):
        kernel.run(seeded(seed))
        cell = run(kernel, body, f"--backend {backend}")
        shown.append((cell.hit, cell.stdout, kernel.run(DRAW).stdout))
    assert shown[1] == (True, *shown[0][1:])
    assert shown[2] == shown[1] if seeds_itself else not shown[2][0]


def test_draw_from_a_state_that_has_moved_on_is_a_miss(kernel):
    first, second = (run(kernel, "y = torch.rand(1)") for _ in range(2))
    assert not second.hit and "seed at the top" in first.why


def test_map_follows_its_items_and_the_seed(kernel):
    options, body = "--map k=ks --collect y", "print(k)\ny = k + random.random()"
    results = []
    for setup in ("ks = [1, 2]; random.seed(0)", "random.seed(0)", "random.seed(1)", "ks = [1, 3]"):
        kernel.run(setup)
        cell = run(kernel, body, options)
        results.append((cell.hit, cell.stdout, kernel.look("y")))
    assert results[1] == (True, "1\n2\n", results[0][2])
    assert [hit for hit, _, _ in results[2:]] == [False, False]


def test_file_read_in_a_worker_counts(kernel, tmp_path):
    (tmp_path / "ab").write_text("1")
    body = "y = open('ba'[::-1]).read()\nbig = torch.ones(1 << 19)"
    store_then_hit(kernel, body, "--backend process")
    kernel.run("assert big.sum() == 1 << 19")
    (tmp_path / "ab").write_text("2")
    assert not run(kernel, body, "--backend process").hit


# What is refused, and what is run but not stored


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("x.add_(1)", "it changes `x` in place"),
        ("log.append(1)", "it changes `log` in place"),
        ("grow()", "it changes `log` in place"),
        ("torch.save(x, 'x.pt')", "it writes the file x.pt"),
    ],
)
def test_side_effect_is_refused(kernel, body, said):
    kernel.run("x, log = torch.zeros(1), []\ndef grow(): log.append(1)")
    assert said in kernel.fail(f"%%gputask --cache\nprint('ran')\n{body}").text
    assert kernel.look("x.item(), log, os.path.exists('x.pt')") == (0, [], False)


@pytest.mark.parametrize(
    ("setup", "body", "said"),
    [
        ("rng = np.random.default_rng(0)", "y = rng.random()", "`rng` changed while it ran"),
        ("m = torch.nn.BatchNorm1d(1)", "y = m(torch.ones(2, 1))", "`m` changed while it ran"),
        ("import zipapp; os.mkdir('p')", "zipapp.create_archive('p', main='a:b')", "it wrote p.pyz"),
        ("import socket; s = socket.socket()", "y = s.family", "`s` holds a socket"),
        ("pass", "lazy = (n for n in 'a')", "`lazy` holds a generator, which cannot be pickled"),
        ("from os import stat", "y = stat('.').st_mtime", "Write os.stat"),
        ("n = 1", "y = eval('n')", "must run in the foreground"),
        ("k = 1", "for _ in os.sep[1:]: k = 2\ny = k", "Add `--reads k`"),
    ],
)
def test_doubt_means_that_it_runs_each_time(kernel, setup, body, said):
    kernel.run(setup)
    for _ in range(2):
        cell = run(kernel, body)
        assert not cell.hit
        assert said in cell.stderr


def test_failed_run_is_not_stored(kernel):
    for _ in range(2):
        assert kernel.fail("%%gputask --cache --wait\nprint('ran')\n1 / 0").stdout == "ran\n"


# What a hit gives


def test_output_is_replayed(kernel):
    body = """
        import sys, matplotlib.pyplot as plt
        from IPython.display import HTML, clear_output
        print('gone'); clear_output(wait=True)
        print('out'); print('err', file=sys.stderr)
        display('first', display_id=True).update(HTML('<b>x</b>'))
        plt.plot([1, 2]); plt.show()
        {'last': 1}
    """
    first, second = store_then_hit(kernel, body)
    assert (visible(second), second.stderr) == (visible(first), "err\n")
    assert len(second.displays) == 3
    assert kernel.look(f"Out[{second.count}]") == {"last": 1}


SETUP = """
    class Net(torch.nn.Linear): pass
    X, table, gone = torch.arange(6.0), {'k': [1]}, 0
    df = pd.DataFrame({'u': [1, 2]})
    def scaled(): return factor * 2
    open('empty.txt', 'w').close()
"""
FIRST = """
    import xml.dom.minidom
    torch.manual_seed(0)
    model = Net(2, 1); opt = torch.optim.Adam(model.parameters())
    for step in range(2):
        loss = model(X.view(3, 2)).sum(); loss.backward(); opt.step()
    whole = torch.zeros(4); tail, array = whole[2:], whole.numpy()
    view, inner, column, factor = X[1:], table['k'], df['u'], 3
    doubled = scaled()
    class Made:
        def get(self): return factor
    made = Made()
    with open('empty.txt') as file: pass
    del gone
"""
SECOND = "total = model.weight.sum().item() + made.get() + len(column)"
CHECKS = """
    assert type(model) is Net and opt.param_groups[0]['params'][0] is model.weight in opt.state
    tail += 1; assert whole.tolist() == array.tolist() == [0, 0, 1, 1]
    view[0] = 9; assert X[1] == 9 and inner is table['k']
    df.loc[0, 'u'] = 5; assert column[0] == (1 if pd.__version__ >= '3' else 5)
    factor = 4; assert (made.get(), scaled(), doubled) == (4, 8, 6) and type(made) is Made
    assert file.closed and 'gone' not in globals() and xml.dom.minidom.parseString
    print(total, loss.item(), step, model.weight.grad)
"""


@pytest.mark.slow
def test_results_outlive_the_kernel(tmp_path):
    shown = []
    for _ in range(2):
        kernel = Kernel(CPU, GPUCELLS_CACHE_DIR=str(tmp_path))
        try:
            for source in ("%load_ext gpucells", IMPORTS, SETUP):
                kernel.run(source)
            cells = [run(kernel, body) for body in (FIRST, SECOND)]
            assert [cell.hit for cell in cells] == [bool(shown)] * 2, [cell.why for cell in cells]
            if shown:
                assert "stores no autograd graph" in kernel.fail("loss.backward()").error
            shown.append(kernel.run(CHECKS).stdout)
        finally:
            kernel.close()
    assert shown[0] == shown[1]


TWO_GPUS = stand_in("4096,4096")


@pytest.mark.parametrize("machine", [pytest.param(TWO_GPUS, marks=marks(TWO_GPUS), id="stand-in")])
def test_tensors_return_to_their_devices(kernels, machine):
    with kernels.lend(machine) as kernel:
        kernel.run(f"{IMPORTS}\nx, two = torch.ones(3).cuda(), torch.full((3,), 2.0).cuda()")
        body = "busy(0.2); y = x.clone(); part = y[1:]; far = torch.arange(2).to('cuda:1'); host = y.cpu()"
        store_then_hit(kernel, body)
        places = kernel.look("[(str(t.device), t.tolist()) for t in (y, far, host)]")
        assert places == [("cuda:0", [1, 1, 1]), ("cuda:1", [0, 1]), ("cpu", [1, 1, 1])]
        assert kernel.look("part.data_ptr() - y.data_ptr()") == 4

        kernel.run("%%gputask\nbusy(0.5); x.copy_(two);")
        assert not run(kernel, body).hit
        assert kernel.look("host.tolist()") == [2, 2, 2]


def test_the_task_table_marks_a_hit(kernel):
    notes = []
    for _ in range(2):
        kernel.run("%%gputask marked --cache --wait\nmarked = 6 * 7")
        notes.append("restored from the cache" in kernel.run("%gputasks").stdout.rpartition("marked")[2])

    assert notes == [False, True]
