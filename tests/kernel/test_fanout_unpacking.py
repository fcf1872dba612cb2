"""`--map a,b=EXPR` unpacks each item, as a `for` loop does."""

import pytest

GRID = "import gpucells, itertools, os\ngrid = list(itertools.product([1, 2], [10, 20]))\nlr = 'outer'"


@pytest.fixture
def kernel(worker_kernel, tmp_path):
    worker_kernel.run(f"{GRID}\nos.environ['GPUCELLS_CACHE_DIR'] = {str(tmp_path / 'store')!r}")
    return worker_kernel


@pytest.mark.parametrize(
    "options",
    [
        '--map "lr,bs=grid"',
        "--map lr, bs = grid",
        "--map (lr,bs)=itertools.product([1, 2], [10, 20])",
        "--map _,(lr,bs)=enumerate(grid)",
        "--map lr,*_,bs=[(a, 0, 0, b) for a, b in grid]",
        "--map lr,bs=map(iter, grid)",
        "--map lr,bs=grid --backend process --concurrency 1",
    ],
)
def test_each_item_is_unpacked(kernel, options):
    kernel.run(f"%%gputask {options} --collect y,bs --wait\ny = lr * bs")
    assert kernel.look("y, bs, lr") == ([10, 20, 20, 40], [10, 20, 10, 20], "outer")


def test_items_overlap_unless_they_change_the_same_part(kernel):
    kernel.run("%%gputask --map lr,bs=grid[:2] --wait\nmeet()")
    kernel.run("log = []")
    kernel.run("%%gputask --map i,to=[(0, log), (1, log)] --wait\nif not i: lag()\nto.append(i)")
    assert kernel.look("log") == [0, 1]


def test_a_function_of_the_cell_sees_its_own_item(kernel):
    kernel.run("%%gputask --map lr,bs=grid --collect y --wait\ndef f(): return lr * bs\ny = f()")
    assert kernel.look("y") == [10, 20, 20, 40]


def test_copy_takes_the_whole_item(kernel):
    kernel.run("rows = [(0, [])]")
    kernel.run("%%gputask --map i,log=rows --copy i,log --wait\nlog.append(i)")
    assert kernel.look("rows") == [(0, [])]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--map lr,lr=grid", ["`lr` twice"]),
        ("--map lr,a.b=grid", ["does not start with a variable"]),
        ("--map lr,bs=grid --copy bs", ["--copy bs,lr"]),
        ("--map lr,bs=[(1, 2), (3,)]", ["expected 2, got 1", "item 1 (--map unpacks (3,) into `lr, bs`)"]),
        ("--map lr,bs=[5]", ["cannot unpack", "--map unpacks 5 into `lr, bs`"]),
        ("--map lr,bs=[(1, 0)]", ["ZeroDivisionError", "item 0 (lr=1, bs=0)"]),
    ],
)
def test_errors_say_what_is_wrong(kernel, options, words):
    cell = kernel.fail(f"%%gputask job {options} --wait\nlr / bs")
    text = f"{cell.error}\n{cell.traceback}"
    assert [word for word in words if word not in text] == []


def test_the_cache_tells_the_order_of_the_names(kernel):
    found = []
    for names in ("lr,bs", "lr,bs", "bs,lr"):
        kernel.run(f"%%gputask job --map {names}=grid[:1] --collect y --cache --wait\ny = lr - bs")
        found.append(kernel.look("y, gpucells.task('job').cached"))
    assert found == [([-9], False), ([-9], True), ([9], False)]


def test_each_item_has_its_own_checkpoint(kernel):
    kernel.run("""
        %%gputask job --map lr,bs=grid --collect y --retries 1 --wait
        if (y := gpucells.checkpoint.load(default=None)) is None:
            gpucells.checkpoint.save(lr * bs)
            raise RuntimeError
    """)
    assert kernel.look("y") == [10, 20, 20, 40]
