"""Code that gpucells cannot see: how it is ordered, how a user lifts that, and the check behind it."""

import textwrap

import pytest

LIBRARY = """
    import probe
    def look(*given): probe.meet()
    def load(path): return open(path).read()
    def spoil(change, wait=False):
        if wait:
            probe.gate("spoiling")
        exec(change[0], {"thing": change[1]})
    def clip(array): array[0] = 0
    def configure(value):
        import os, torch
        os.environ["CONFIGURED"], torch.backends.cudnn.benchmark = value, value == "new"
"""
DATA = """
    import dataclasses, numpy as np, pandas as pd, torch, gpucells
    @dataclasses.dataclass
    class Settings:
        rate: float = 0.5
"""
CHANGES = {
    "tensor": ("torch.ones(4)", "thing.add_(1)"),
    "tensor through numpy": ("torch.ones(4)", "thing.numpy()[1] = 2"),
    "array": ("np.ones(4)", "thing[0] = 2"),
    "list": ("[1, 2]", "thing.reverse()"),
    "attribute": ("Settings()", "thing.rate = 1"),
    "layer": ("torch.nn.Dropout().eval()", "thing.p = 0"),
    "column": ("pd.DataFrame({'a': [1]})", "thing['b'] = 2"),
    "value in a frame": ("pd.DataFrame({'a': [1]})", "thing.loc[0, 'a'] = 2"),
}


@pytest.fixture
def kernel(kernel):
    """With one library that is installed and undescribed, and the same code under `assume_safe`."""
    folder = kernel.folder / "site-packages"
    folder.mkdir(exist_ok=True)
    for name in ("theirs", "unseen"):
        (folder / f"{name}.py").write_text(textwrap.dedent(LIBRARY))
    kernel.run(f"import sys; sys.path.append({str(folder)!r}); sys.path_importer_cache.clear()")
    kernel.run(textwrap.dedent(DATA) + "import theirs, unseen\nX = np.ones(2)")
    return kernel


def test_a_wait_names_the_call_and_the_setting_that_lifts_it(kernel):
    kernel.run("%%gputask a\ngate()\ntheirs.clip(X)")
    kernel.run("%%gputask b\nprint(X)")
    kernel.until(lambda: "theirs.clip" in kernel.look("gpucells.task('b').why"), "the reason")

    why = kernel.look("gpucells.task('b').why")
    assert "`X`, which task 'a' may change" in why and "--readonly X" in why and "assume_safe" in why


@pytest.mark.parametrize(
    "reading", ["os.environ['CONFIGURED'] == 'new'", "os.getenv('CONFIGURED') == 'new'", "cudnn.benchmark"]
)
@pytest.mark.parametrize("reads_first", [False, True])
def test_it_may_change_a_setting_that_another_cell_reads(kernel, reading, reads_first):
    kernel.run("import os\nfrom torch.backends import cudnn\ntheirs.configure('old')")
    first, second = ["theirs.configure('new')", f"is_new = {reading}"][:: -1 if reads_first else 1]
    kernel.run(f"%%gputask a\ngate()\n{first}")
    kernel.run(f"%%gputask b\n{second}")
    kernel.until(lambda: "may change it" in kernel.look("gpucells.task('b').why"), "the reason")
    assert "theirs.configure" in kernel.look("gpucells.task('b').why")
    kernel.gates.open()

    assert kernel.run("%gpuwait\ntheirs.configure('old')\nis_new").result == str(not reads_first)


def test_a_later_cell_sets_a_flag_back_though_it_has_that_value_now(kernel):
    kernel.run("theirs.configure('old')")
    kernel.run("%%gputask a\ngate()\ntheirs.configure('new')")
    kernel.run("%%gputask b\ntorch.backends.cudnn.benchmark = False")
    kernel.until(lambda: "theirs.configure" in kernel.look("gpucells.task('b').why"), "the reason")
    kernel.gates.open()
    kernel.run("%gpuwait")

    assert kernel.look("torch.backends.cudnn.benchmark") is False


def test_assume_safe_lets_two_users_of_a_package_overlap(kernel):
    kernel.run("%config GPUCells.assume_safe = ['probe', 'theirs']")
    kernel.run("%%gputask\ntheirs.look(X, 'a.txt')")
    kernel.run("%%gputask\ntheirs.look(X, 'a.txt')")
    kernel.run("%gpuwait")


def test_a_users_description_is_followed(kernel):
    text = 'package = "theirs"\n[[calls]]\nof = "theirs"\nnames = "look"\n'
    text += '[[calls]]\nof = "theirs"\nnames = "load"\nreads = "0 path"\n'
    (kernel.folder / "theirs.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    kernel.run("%config GPUCells.descriptions = ['theirs.toml']")

    kernel.run("%%gputask\ntheirs.look(X)\ngate()\nopen('made.txt', 'w').write('new');")
    reader = kernel.run("%%gputask reader\ntheirs.look(X)\nprint(theirs.load(path='made.txt'))")
    kernel.until(lambda: "the file `made.txt`" in kernel.look("gpucells.task('reader').why"), "the wait")
    kernel.gates.open()
    kernel.run("%gpuwait")
    assert reader.stdout == "new\n"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('package = "a"\n[[calls]]\nof = "a"\nnames = "f"\nread = "0"', "`read` is not a key here"),
        ('package = "a"\n[[calls]]\nof = "a"\nnames = "f"\nreturns = "veiw"', "'veiw' is not one of"),
        ('[[calls]]\nof = "a"', "lacks the key 'package'"),
        ("package = a", "line 1"),
    ],
)
def test_a_wrong_description_is_refused_with_the_cause(kernel, text, problem):
    (kernel.folder / "wrong.toml").write_text(text)
    cell = kernel.submit("%config GPUCells.descriptions = ['wrong.toml']")
    assert problem in cell.text + cell.stderr and "wrong.toml" in cell.text + cell.stderr


@pytest.mark.parametrize(("made", "change"), CHANGES.values(), ids=list(CHANGES))
def test_a_change_after_a_later_cell_has_read_fails_the_task(kernel, made, change):
    kernel.run(f"data = {made}")
    task = kernel.run(f"%%gputask job\nunseen.spoil(({change!r}, data), wait=True)")
    kernel.until_reached("spoiling")
    kernel.run("print(data)")
    kernel.gates.open("spoiling")

    assert "task 'job' failed" in kernel.fail("%gpuwait").error.lower()
    assert "`data` changed while task 'job' and a plain cell used it" in task.error
    assert "`unseen.spoil` counts as changing its arguments" in task.error


def test_a_plain_cells_change_fails_it_and_the_earlier_reader(kernel):
    task = kernel.run("%%gputask job\ngate()\nprint(X)")
    assert "`X` changed while a plain cell and task 'job' used it" in kernel.fail("unseen.clip(X)").error
    kernel.gates.open()
    kernel.fail("%gpuwait")
    assert "HiddenChange" in task.error


def test_items_of_a_map_that_change_what_they_share_fail_it(kernel):
    cell = kernel.fail("%%gputask job --map i=range(2) --wait\nunseen.clip(X)")
    assert "`X` changed while task 'job' and its other items used it" in cell.error


def test_a_change_that_no_cell_overlapped_is_no_failure_and_is_ordered_afterwards(kernel):
    cell = kernel.run("%%gputask first --wait\nunseen.clip(X)")
    assert cell.text == "" and "`unseen.clip` counts as changing" in kernel.look("gpucells.task('first').why")

    kernel.run("X = np.ones(2)")
    kernel.run("%%gputask\ngate()\nunseen.clip(X)")
    reader = kernel.run("%%gputask reader\nprint(X[0])")
    kernel.until(lambda: "may change" in kernel.look("gpucells.task('reader').why"), "the wait")
    kernel.gates.open()
    kernel.run("%gpuwait")
    assert reader.stdout == "0.0\n"
