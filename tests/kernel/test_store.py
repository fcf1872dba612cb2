"""After any fault the store gives the earlier good entry, or a miss with a notice."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness.kernel import Kernel
from stored import notebook

from gpucells.headless.cli import main
from gpucells.store import entry
from gpucells.store.entry import FORMAT, Part, Unreadable
from gpucells.store.folder import CHECKPOINTS, RESULTS, Store

CACHED = "%%gputask job --cache --wait\ny = bytes(range(256)) * n"
SAVING = "%%gputask job --wait --resume\nbefore = checkpoint.load()\ncheckpoint.save(new)\n1 / 0"


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUCELLS_CACHE_DIR", str(tmp_path / "store"))
    return Store()


@pytest.fixture
def kernel(kernel):
    kernel.run("import gpucells, os\nfrom gpucells import checkpoint\nn = 4")
    return kernel


def put(store, shelf, name, data):
    store.put(shelf, name, {"task": name, "notebook": "nb"}, [Part.of(data)])


def get(store, shelf, name):
    with store.open(store.path(shelf, name)) as opened:
        return b"".join(opened.parts())


def names(store, shelf):
    return {each.path.stem for each in store.find(shelf)}


def entries(kernel):
    return list((kernel.folder / "cache").glob("*/*"))


def is_hit(kernel):
    return kernel.look("gpucells.task('job').cached")


def test_every_cut_and_every_flipped_byte_is_noticed(store):
    put(store, CHECKPOINTS, "a", b"contents")
    path = store.path(CHECKPOINTS, "a")
    good = path.read_bytes()
    for at in range(len(good)):
        for damaged in (good[:at], good[:at] + bytes([good[at] ^ 0x81]) + good[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(Unreadable):
                get(store, CHECKPOINTS, "a")


def test_cap_evicts_the_results_used_longest_ago_and_no_checkpoint(store, monkeypatch):
    monkeypatch.setenv("GPUCELLS_CACHE_SIZE", "35kB")
    put(store, CHECKPOINTS, "live", bytes(10_000))
    os.utime(store.path(CHECKPOINTS, "live"), (0, 0))
    for age, name in enumerate("ab"):
        put(store, RESULTS, name, bytes(10_000))
        os.utime(store.path(RESULTS, name), (10 - age, 10 - age))
    put(store, RESULTS, "c", bytes(10_000))
    assert names(store, RESULTS) == {"a", "c"}

    with pytest.raises(OSError, match="Raise GPUCELLS_CACHE_SIZE"):
        put(store, RESULTS, "huge", bytes(30_000))
    assert names(store, RESULTS) == {"a", "c"}

    put(store, CHECKPOINTS, "larger-than-the-cap", bytes(40_000))
    assert (names(store, RESULTS), len(names(store, CHECKPOINTS))) == (set(), 2)


def test_it_is_private(store):
    put(store, RESULTS, "a", b"x")
    path = store.path(RESULTS, "a")
    assert [each.stat().st_mode & 0o77 for each in (store.root, path.parent, path)] == [0, 0, 0]
    path.chmod(0o666)
    with pytest.raises(PermissionError, match="another user"):
        get(store, RESULTS, "a")


def test_list_and_clear(store, capsys):
    put(store, RESULTS, "features", bytes(2048))
    put(store, CHECKPOINTS, "train", b"x")
    store.path(CHECKPOINTS, "cut").write_bytes(b"gpu")
    assert main(["cache", "list"]) == 0
    listed = capsys.readouterr().out
    assert all(text in listed for text in ("features", "train", "(is damaged)", "1 result and 2 checkpoints"))

    main(["cache", "clear", "--keep-checkpoints"])
    assert (names(store, RESULTS), names(store, CHECKPOINTS)) == (set(), {"train", "cut"})
    main(["cache", "clear"])
    assert not names(store, CHECKPOINTS)


WRITER = """
import os, sys
from gpucells.store.entry import Part
from gpucells.store.folder import Store
def chunks():
    yield b"new" * 100_000
    os.kill(os.getpid(), 9)
Store().put("checkpoints", "a", {}, [Part(600_000, chunks())])
"""


def test_kill_during_a_write_leaves_the_earlier_entry(store):
    put(store, CHECKPOINTS, "a", b"old")
    assert subprocess.run([sys.executable, "-c", WRITER]).returncode == -signal.SIGKILL
    assert get(store, CHECKPOINTS, "a") == b"old"

    [partial] = store.partial_files(CHECKPOINTS)
    os.utime(partial.path, (0, 0))
    put(store, CHECKPOINTS, "b", b"")
    assert not store.partial_files(CHECKPOINTS)


# Through a kernel


def test_truncated_result_runs_again_with_a_notice(kernel):
    kernel.run(CACHED)
    [path] = entries(kernel)
    os.truncate(path, path.stat().st_size // 2)
    assert "The stored result is damaged" in kernel.run(CACHED).stderr
    assert not is_hit(kernel)
    assert not kernel.run(CACHED).stderr and is_hit(kernel)
    assert kernel.look("y") == bytes(range(256)) * 4


def test_truncated_checkpoint_gives_the_default_with_a_notice(kernel):
    kernel.run("new = 1")
    kernel.fail(SAVING)
    os.truncate(entries(kernel)[0], 40)
    assert "The checkpoint is damaged" in kernel.fail(SAVING).stderr
    assert kernel.look("before") is None


def test_entry_of_a_newer_release_is_left_alone(kernel):
    kernel.run(CACHED)
    [path] = entries(kernel)
    path.write_bytes(b"gpucells" + (FORMAT + 1).to_bytes(4, "little") + path.read_bytes()[12:])
    assert "needs a newer gpucells" in kernel.run(CACHED).stderr


def test_full_disk_fails_no_task(fresh_kernel):
    kernel = fresh_kernel
    kernel.run("import resource, gpucells\nfrom gpucells import checkpoint\nnew, n = 'good', 10_000")
    kernel.fail(SAVING)
    # The operating system then refuses a write part of the way through, as it does on a full disk.
    kernel.run("resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))\nnew = bytes(1 << 21)")
    assert "A checkpoint was not saved: File too large" in kernel.fail(SAVING).stderr
    assert kernel.fail(SAVING).error.startswith("ZeroDivisionError")
    assert kernel.look("before") == "good"

    assert "The results were not stored" in kernel.run(CACHED).stderr
    assert (kernel.look("len(y)"), len(entries(kernel))) == (2_560_000, 1)


def test_store_that_is_no_folder_fails_no_task(kernel):
    (kernel.folder / "cache").touch()
    try:
        assert "--cache was not used, because the store" in kernel.run(CACHED).stderr
    finally:
        (kernel.folder / "cache").unlink()


def test_two_kernels_at_once(tmp_path):
    """They store, hit and evict the same few entries."""
    kernels = [Kernel(GPUCELLS_CACHE_DIR=str(tmp_path), GPUCELLS_CACHE_SIZE="700kB") for _ in range(2)]
    try:
        for kernel in kernels:
            kernel.run("%load_ext gpucells\nimport gpucells")
        cells = [
            (kernel, kernel.send(source))
            for turn in range(24)
            for kernel in kernels
            for source in (f"n = {1000 + turn // 2 % 3}", CACHED, "assert y == bytes(range(256)) * n")
        ]
        assert [kernel.wait(cell).text for kernel, cell in cells] == [""] * len(cells)
        for kernel in kernels:
            assert kernel.look("{task.cached for task in gpucells.tasks()}") == {True, False}
    finally:
        for kernel in kernels:
            kernel.close()


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_samples_of_every_format_still_open(store, version):
    shutil.copytree(Path(notebook.__file__).with_name(f"format-{version}"), store.root)
    for path in store.root.rglob("*"):
        path.chmod(0o700)
    # Here, the libraries have other versions than those that the sample names.
    [result] = store.find(RESULTS)
    with store.open(result.path) as opened:
        about, parts = opened.about | {"conditions": {}}, list(map(Part.of, opened.parts()))
    with open(result.path, "wb") as file:
        entry.write(file, about, parts)

    kernel = Kernel(GPUCELLS_CACHE_DIR=str(store.root), **notebook.ENVIRONMENT)
    try:
        kernel.run(notebook.SETUP)
        assert "does not record the values" in kernel.run(notebook.RESUMED).stderr
        assert not store.find(CHECKPOINTS)
        loaded = "state['epoch'], type(m := state['model']) is Net, m.weight.item(), state['losses'].tolist()"
        assert kernel.look(loaded) == (3, True, 2, [0.5, 0.25])

        if sys.version_info[:2] == (3, 11):  # as for the sample: Python's version is part of the key
            cell = kernel.run(notebook.CACHED)
            assert kernel.look("gpucells.task('results').cached"), kernel.run("%gpuwhy results").text
            assert (cell.stdout, cell.result) == ("printed\n", "42")
            kernel.run("""
                opt.step(); tail += 1; view += 1
                assert model.weight.item() == 1.5 and whole.tolist() == [0, 1, 3, 4] and X[1] == 2
                assert inner is table['k'] and (seven(), Made.size, file.closed) == (7, 3, True)
            """)
    finally:
        kernel.close()
