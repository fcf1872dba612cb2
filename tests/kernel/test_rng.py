"""Random numbers beyond the cases in cases/random.txt and cases/same-results.txt."""

import importlib.util
import random

import pytest

from gpucells.rng.libraries.twister import is_from_entropy

IMPORTS = "import random, time, numpy as np, torch"
SEED = "random.seed({0}); np.random.seed({0}); torch.manual_seed({0});"
DRAW = "(random.random(), np.random.rand(), torch.rand(1).item())"


def run(kernel, *sources):
    for cell in [kernel.send(source) for source in (*sources, "%gpuwait")]:
        assert not kernel.wait(cell).error, cell.traceback


def test_split_does_not_depend_on_timing_or_on_the_runner(kernel):
    def numbers(pause, between, blocking):
        run(
            kernel,
            f"{IMPORTS}\n%config GPUCells.blocking = {blocking}\n%config GPUCells.rng = 'split'",
            SEED.format(1),
            f"%%gputask\n{pause}\na = {DRAW}",
            between,
            "%%gputask\npass",
            between,
            f"%%gputask\nb = {DRAW}",
            f"c = {DRAW}",
            f"%%gputask\n{pause}\n{SEED.format(2)}",
            between,
            f"%%gputask\nd = {DRAW}",
            f"e = {DRAW}",
        )
        return kernel.look("a + b + c + d + e")

    first = numbers("lag()", "pass", False)
    assert len(set(first)) == 15
    assert numbers("pass", "%gpuwait", False) == numbers("pass", "pass", True) == first


@pytest.mark.parametrize("magic", ["%%gputask later\n", ""], ids=["task", "plain"])
def test_under_split_a_draw_waits_for_the_seed_and_not_for_the_end(kernel, magic):
    kernel.run(f"{IMPORTS}\n%config GPUCells.rng = 'split'")
    kernel.run("%%gputask first\ngate('before')\ntorch.manual_seed(3)\ngate('after')")
    later = kernel.send(f"{magic}print(len(torch.rand(2)))")
    kernel.until(lambda: "'first'" in later.text and "random numbers" in later.text, "the reason")

    kernel.gates.open("before")

    kernel.until(lambda: later.stdout == "2\n", "the draw")
    assert kernel.state("first") == "running"


def test_tasks_that_seed_themselves_overlap(kernel):
    kernel.run(IMPORTS)
    run(kernel, *(f"%%gputask\n{SEED.format(7)}\n{name} = {DRAW}\nmeet()" for name in "ab"))
    assert kernel.look("a == b")


def test_the_libraries_are_untouched_once_the_tasks_have_ended(kernel):
    originals = "[random.random, shuffle.__func__, np.random.mtrand._rand, torch.random.default_generator]"
    run(kernel, f"{IMPORTS}\nfrom random import shuffle\nbefore = [id(x) for x in {originals}]")
    run(kernel, f"%%gputask\nduring = [id(x) for x in {originals}]")

    kernel.run(f"assert before == [id(x) for x in {originals}] and set(before).isdisjoint(during)")


def test_a_task_that_holds_the_global_generator_itself_runs_alone(kernel):
    run(kernel, "import functools, random\ndraw = functools.partial(random.getrandbits, 30)")
    run(kernel, "%%gputask job\nrandom.seed(4)\nx = draw()")

    assert kernel.run("random.seed(4); x == draw()").result == "True"
    assert "`draw`" in kernel.run("%gpuwhy job").stdout


def waits(kernel, cell):
    kernel.until(lambda: "random numbers" in cell.text, "the reason for the wait")
    return cell.text


@pytest.mark.parametrize("magic", ["%%gputask later\n", ""], ids=["task", "plain"])
def test_setting_split_ends_a_wait_for_a_running_task(kernel, magic):
    kernel.run(f"{IMPORTS}\n{SEED.format(0)}")
    kernel.run(f"%%gputask first\n{DRAW}\ngate()")
    if magic:
        assert "'first'" in waits(kernel, kernel.run(f"{magic}a = {DRAW}"))

    kernel.run("%config GPUCells.rng = 'split'")

    kernel.run("assert len(a) == 3" if magic else DRAW)
    assert kernel.state("first") == "running"


@pytest.mark.parametrize(
    ("options", "start"),
    [("", ""), ("--backend process", ""), ("", "os.chdir('.')")],
    ids=["thread", "worker", "foreground"],
)
def test_seed_option_gives_each_attempt_the_same_and_leaves_the_notebook_alone(kernel, options, start):
    run(
        kernel,
        f"{IMPORTS}\nimport os\ntries = []\n{SEED.format(0)}",
        f"%%gputask --seed 9 --retries 1 {options}\n{start}\ntries.append({DRAW})\nassert len(tries) == 2",
        f"after = {DRAW}",
    )
    kernel.run(f"{SEED.format(9)}\nassert tries == [{DRAW}] * 2\n{SEED.format(0)}\nassert after == {DRAW}")


def test_the_seed_option_is_part_of_the_cache_key(kernel):
    kernel.run(IMPORTS)
    shown = []
    for seed in (1, 2, 1):
        run(kernel, f"%%gputask job --cache --seed {seed}\ny = {DRAW}")
        shown.append(kernel.look("y, __import__('gpucells').task('job').cached"))
    assert shown[2] == (shown[0][0], True) and shown[1][0] != shown[0][0] and not shown[1][1]


def test_a_map_that_draws_moves_the_notebook_on_without_holding_it_up(kernel):
    sweep = "%%gputask --map i=range(2) --collect {0} {1}\n{0} = random.random()\n{2}"
    kernel.run("import random\nrandom.seed(0)")
    kernel.run(sweep.format("a", "", "gate()"))
    kernel.run(sweep.format("b", "", ""))
    kernel.run("after = random.random()")
    kernel.gates.open()
    run(kernel, sweep.format("c", "--seed 1", ""), "random.seed(5)", sweep.format("d", "--seed 1", ""))

    kernel.run("assert len({*a, *b, *c, after}) == 7 and c == d")
    kernel.run("assert random.random() == random.Random(5).random()")


def test_a_draw_that_was_not_foreseen_fails_and_names_both_cells(kernel):
    kernel.run("import probe, random\nrandom.seed(0)")
    kernel.run("probe.hidden = eval('lambda: __import__(\"random\").random()', vars(probe))")
    first = kernel.run("%%gputask first\ngate()\nprobe.hidden()")
    kernel.run("%%gputask second --wait\nrandom.random()")
    kernel.gates.open()

    error = kernel.until_failed(first)
    assert "'first'" in error and "'second'" in error and "`random`" in error


@pytest.mark.parametrize(
    ("draw", "reason"), [("random.random()", "started before"), ("torch.rand(1)", "used directly")]
)
def test_a_thread_from_before_the_task_does_not_silently_get_other_numbers(kernel, draw, reason):
    kernel.run(f"{IMPORTS}\n{SEED.format(0)}\nimport multiprocessing.pool as mp\npool = mp.ThreadPool(1)")
    cell = kernel.submit(f"%%gputask\n{DRAW}\npool.apply(lambda: {draw})")
    assert reason in kernel.until_failed(cell)
    kernel.submit("%gpuwait")
    kernel.run("pool.terminate()")


def test_a_plain_cell_that_seeds_as_a_task_ends_is_not_taken_for_a_direct_use(kernel):
    """The task's check is held just before it reads the library's own generator."""
    kernel.run("""
        import contextlib, probe, random, sys
        def pause(frame, event, _):
            names = frame.f_back.f_code.co_name, frame.f_code.co_name
            if event == "call" and names == ("_was_bypassed", "state"):
                sys.setprofile(None), meet()
                with contextlib.suppress(TimeoutError):  # the seeding is right to wait for the check
                    gate("seeded", seconds=0.5)
        probe.pause_check = lambda: sys.setprofile(pause)
        exec("def arm(): pause_check()", vars(probe))
        random.seed(0)
    """)
    kernel.run("%%gputask drawing\nrandom.random()\nprobe.arm()")
    kernel.run("meet()\nrandom.seed(1)")
    kernel.gates.open("seeded")

    assert kernel.outcome("drawing") == "done"


def test_an_import_that_draws_does_so_for_the_first_task_that_wants_it(kernel, tmp_path):
    source = "import probe, random\nprobe.meet()\nvalue = random.random()"
    (tmp_path / "draws_at_import.py").write_text(source)
    kernel.run(f"import probe, random, sys\nsys.path.append({str(tmp_path)!r})\nrandom.seed(0)")
    kernel.run("probe.load = eval('lambda: __import__(\"draws_at_import\").value', vars(probe))")
    body = "{0} = probe.load(), random.random()"
    run(kernel, f"%%gputask\nmeet()\n{body.format('a')}", f"%%gputask\n{body.format('b')}", "sys.path.pop()")

    kernel.run(
        "random.seed(0); x, y, z = (random.random() for _ in 'xyz')\nassert (a, b) == ((x, y), (x, z))"
    )


@pytest.mark.slow
def test_generators_that_were_never_seeded_keep_no_cell_waiting(fresh_kernel):
    kernel = fresh_kernel
    task = f"%%gputask\n{{}} = {DRAW}\nmeet(parties=3)"
    saving = f"with torch.random.fork_rng():\n    {DRAW}"
    for _ in range(2):
        run(kernel, IMPORTS, saving, task.format("a"), task.format("b"), f"c = {DRAW}\nmeet(parties=3)")
        kernel.run(f"assert len({{*a, *b, *c, *{DRAW}}}) == 12")

    kernel.run("hidden = eval('lambda: (time.sleep(0.1), random.seed(1))', {'time': time, 'random': random})")
    run(kernel, "%%gputask\nhidden()", "assert random.random() == 0.13436424411240122")

    for seed, draw in (
        ("np.random.set_state(np.random.RandomState(1).get_state())", "np.random.rand()"),
        ("torch.default_generator.manual_seed(2**63)", "torch.rand(1).item()"),
    ):
        run(kernel, seed, f"%%gputask\nlag()\na = {draw}", f"b = {draw}")
        kernel.run(f"{seed}\nassert (a, b) == ({draw}, {draw})")


@pytest.mark.parametrize("seed", [0, 2**200, "text", None])
@pytest.mark.parametrize("drawn", [0, 3, 3 * 624 + 3])
def test_a_seed_from_before_loading_shows_in_the_state_of_random(seed, drawn):
    generator = random.Random(seed)
    generator.getrandbits(32 * drawn)
    assert is_from_entropy(generator.getstate()[1]) == (seed is None)


def test_a_client_that_connects_neither_waits_nor_draws(kernel):
    kernel.run("import random\nrandom.seed(0)")
    kernel.run("%%gputask\ngate()\nrandom.random()")
    assert "Python" in kernel.look("get_ipython().banner")


def test_a_seed_from_before_loading_counts(kernel):
    run(kernel, "%unload_ext gpucells\n" + IMPORTS, SEED.format(2**31), "%load_ext gpucells")
    run(kernel, f"%%gputask\nlag()\na = {DRAW}", f"b = {DRAW}")
    kernel.run(f"{SEED.format(2**31)}\nassert (a, b) == ({DRAW}, {DRAW})")


@pytest.mark.slow
def test_loader_workers_start_while_another_task_keeps_seeding(kernel):
    run(
        kernel,
        f"{IMPORTS}\nloader = torch.utils.data.DataLoader(range(4), num_workers=1, timeout=30, shuffle=True,"
        " multiprocessing_context='fork')",
        "import threading\ndone = threading.Event()",
        "%%gputask\nwhile not done.is_set():\n    torch.manual_seed(0); torch.rand(1); time.sleep(0)",
        "%%gputask\ntry:\n    torch.manual_seed(1)\n    got = [int(x) for _ in range(15) for x in loader]\n"
        "finally:\n    done.set()",
    )
    kernel.run("torch.manual_seed(1)\nassert got == [int(x) for _ in range(15) for x in loader]")


@pytest.mark.slow
def test_compiling_does_not_wait_for_a_task_that_needs_the_compiler_too(fresh_kernel):
    compiled = "torch.compile(lambda x: x + {}, backend='eager')(torch.ones(1)).item()"
    run(
        fresh_kernel,
        f"{IMPORTS}\n{SEED.format(0)}",
        f"%%gputask\nmeet(seconds=90)\na = {compiled.format(1)}\nfirst = {DRAW}",
        f"%%gputask\nb = {compiled.format(2)}\nmeet(seconds=90)\nsecond = {DRAW}",
        "%%gputask\ndef jitter(x):\n    return x + random.random() + random.uniform(0, 1)\n"
        "c = torch.compile(jitter, backend='eager', fullgraph=True)(torch.zeros(1)).item()",
    )
    assert fresh_kernel.look("(a, b)") == (2, 3)
    fresh_kernel.run(f"{SEED.format(0)}\nassert [first, second] == [{DRAW}, {DRAW}]")
    fresh_kernel.run("assert abs(c - jitter(0)) < 1e-6")


@pytest.mark.slow
def test_tasks_that_are_the_first_to_import_the_libraries(fresh_kernel):
    body = f"{IMPORTS}\n{SEED.format(5)}\nmeet('seeded', seconds=60)\n{{}} = {DRAW}"
    run(fresh_kernel, *(f"%%gputask\n{body.format(name)}" for name in "ab"))
    fresh_kernel.run(f"{SEED.format(5)}\nassert a == b == {DRAW}")


@pytest.mark.slow
def test_without_torchs_private_interface_tasks_run_in_turn(fresh_kernel):
    run(fresh_kernel, f"{IMPORTS}\ndel torch._C._dispatch_tls_set_dispatch_key_included")
    run(
        fresh_kernel,
        *(f"%%gputask {name}\n{SEED.format(6)}\nlag()\n{name} = {DRAW}" for name in "ab"),
    )

    assert fresh_kernel.look("a == b")
    assert "foreground" in fresh_kernel.run("%gpuwhy a").stdout


@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")
def test_cupy_has_a_generator_per_task(gpu_kernel):
    draw = "cupy.random.random_sample(2).tolist()"
    run(gpu_kernel, "import nogpu_cupy, cupy")
    run(gpu_kernel, *(f"%%gputask\ncupy.random.seed({n})\nmeet()\nx{n} = {draw} + {draw}" for n in (1, 2)))

    for n in (1, 2):
        gpu_kernel.run(f"cupy.random.seed({n})\nassert x{n} == {draw} + {draw} and len(set(x{n})) == 4")


@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")
def test_cupys_seeded_state_is_refused_to_and_from_a_worker(gpu_kernel):
    draw = "cupy.random.random_sample(2).tolist()"
    in_worker = "%%gputask --wait --backend process {}\nimport nogpu_cupy\n{}".format
    run(gpu_kernel, "import nogpu_cupy, cupy\ncupy.random.seed(1)")

    assert "--seed N" in gpu_kernel.fail(in_worker("", draw)).error
    run(gpu_kernel, in_worker("--seed 1", f"x = {draw}"), f"assert x == {draw}")
    run(gpu_kernel, in_worker("", "cupy.random.seed(2)"))
    assert "cannot leave its worker" in gpu_kernel.fail(draw).error
    run(gpu_kernel, f"cupy.random.seed(1)\nassert x == {draw}")


@pytest.mark.parametrize("start", ["", "os.chdir('.')"], ids=["thread", "foreground"])
def test_the_seed_option_reaches_the_gpus_generator(gpu_kernel, start):
    run(gpu_kernel, "import os, torch\ntorch.manual_seed(3)")
    run(gpu_kernel, f"%%gputask --seed 4\n{start}\ninside = torch.cuda.initial_seed()")
    gpu_kernel.run("assert (inside, torch.cuda.initial_seed()) == (4, 3)")


def test_a_recurrent_layer_with_dropout_runs_alone_on_a_gpu(gpu_kernel):
    run(gpu_kernel, "import torch", "%%gputask job\nlayer = torch.nn.LSTM(2, 2, num_layers=2, dropout=0.5)")
    assert "cuDNN" in gpu_kernel.run("%gpuwhy job").stdout
