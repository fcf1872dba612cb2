"""Random numbers beyond the cases in cases/same-results.txt."""

import importlib.util

import pytest

IMPORTS = "import random, time, numpy as np, torch"
SEED = "random.seed({0}); np.random.seed({0}); torch.manual_seed({0});"
DRAW = "(random.random(), np.random.rand(), torch.rand(1).item())"


def run(kernel, *sources):
    for cell in [kernel.send(source) for source in (*sources, "%gpuwait")]:
        assert not kernel.wait(cell).error, cell.traceback


def test_unseeded_draws_do_not_depend_on_timing_or_on_the_runner(kernel):
    def numbers(pause, between, blocking):
        run(
            kernel,
            f"{IMPORTS}\n%config GPUCells.blocking = {blocking}",
            SEED.format(1),
            f"%%gputask\ntime.sleep({pause})\na = {DRAW}",
            between,
            "%%gputask\npass",
            between,
            f"%%gputask\nb = {DRAW}",
            f"c = {DRAW}",
            f"%%gputask\ntime.sleep({pause})\n{SEED.format(2)}",
            between,
            f"%%gputask\nd = {DRAW}",
            f"e = {DRAW}",
        )
        return kernel.look("a + b + c + d + e")

    first = numbers(0.2, "pass", False)
    assert len(set(first)) == 15
    assert numbers(0, "%gpuwait", False) == numbers(0, "pass", True) == first


@pytest.mark.parametrize("magic", ["%%gputask later\n", ""], ids=["task", "plain"])
def test_an_unseeded_draw_waits_for_the_seed_and_not_for_the_end(kernel, magic):
    kernel.run(IMPORTS)
    kernel.run("%%gputask first\ngate('before')\ntorch.manual_seed(3)\ngate('after')")
    later = kernel.send(f"{magic}print(len(torch.rand(2)))")
    kernel.until(lambda: "'first'" in later.text and "random numbers" in later.text, "the reason")

    kernel.gates.open("before")

    kernel.until(lambda: later.stdout == "2\n", "the draw")
    assert kernel.state("first") == "running"


def test_seeded_tasks_overlap_under_exact(kernel):
    kernel.run(f"{IMPORTS}\n%config GPUCells.rng = 'exact'")
    run(kernel, *(f"%%gputask\n{SEED.format(7)}\n{name} = {DRAW}\nmeet()" for name in "ab"))
    assert kernel.look("a == b")


def test_the_libraries_are_untouched_once_the_tasks_have_ended(kernel):
    originals = (
        "[random.random, shuffle, np.random.rand, np.random.mtrand._rand, torch.random.default_generator]"
    )
    run(kernel, f"{IMPORTS}\nfrom random import shuffle\nbefore = [id(x) for x in {originals}]")
    run(kernel, f"%%gputask\nduring = [id(x) for x in {originals}]")

    kernel.run(f"assert before == [id(x) for x in {originals}] and set(before).isdisjoint(during)")


def test_a_task_that_holds_the_global_generator_itself_runs_alone(kernel):
    run(kernel, "import functools, random\ndraw = functools.partial(random.randrange, 10**9)")
    run(kernel, "%%gputask job\nrandom.seed(4)\nx = draw()")

    assert kernel.run("random.seed(4); x == draw()").result == "True"
    assert "`draw`" in kernel.run("%gpuwhy job").stdout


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
    # The compiler saves torch's state under its lock. It saves `random`'s before that, where waiting is safe.
    run(
        fresh_kernel,
        f"{IMPORTS}\n%config GPUCells.rng = 'exact'",
        f"%%gputask\nmeet(seconds=90)\na = {compiled.format(1)}",
        f"%%gputask\nrandom.seed(0)\nb = {compiled.format(2)}\nmeet(seconds=90)",
    )
    assert fresh_kernel.look("(a, b)") == (2, 3)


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
        *(f"%%gputask {name}\n{SEED.format(6)}\ntime.sleep(0.1)\n{name} = {DRAW}" for name in "ab"),
    )

    assert fresh_kernel.look("a == b")
    assert "foreground" in fresh_kernel.run("%gpuwhy a").stdout


@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")
def test_cupy_has_a_generator_per_task(gpu_kernel):
    draw = "cupy.random.get_random_state()._random_sample_raw((2,), 'd').tolist()"  # no kernel runs after it
    run(gpu_kernel, "import nogpu_cupy, cupy")
    run(gpu_kernel, *(f"%%gputask\ncupy.random.seed({n})\nmeet()\nx{n} = {draw} + {draw}" for n in (1, 2)))

    for n in (1, 2):
        gpu_kernel.run(f"cupy.random.seed({n})\nassert x{n} == {draw} + {draw} and len(set(x{n})) == 4")


def test_a_recurrent_layer_with_dropout_runs_alone_on_a_gpu(gpu_kernel):
    run(gpu_kernel, "import torch", "%%gputask job\nlayer = torch.nn.LSTM(2, 2, num_layers=2, dropout=0.5)")
    assert "cuDNN" in gpu_kernel.run("%gpuwhy job").stdout
