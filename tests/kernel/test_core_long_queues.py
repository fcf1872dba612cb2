"""Long queues are indexed and summarised for speed, which must lose no order."""

import pytest

pytestmark = pytest.mark.slow
LENGTH = 300


def queue(kernel, *cells):
    for sent in [kernel.send(f"%%gputask\n{cell}") for cell in cells]:
        assert not kernel.wait(sent).error


def test_a_long_chain_keeps_its_order_and_lets_others_pass(kernel):
    kernel.run("log = []")
    kernel.run("%%gputask\ngate()\nlog.append('first')\ntotal = 0")
    queue(
        kernel, *(f"log.append({n})" if n % 2 else f"total = (total * 3 + {n}) % 1009" for n in range(LENGTH))
    )

    assert kernel.run("%%gputask --wait\n6 * 7").result == "42"
    kernel.gates.open()

    total = 0
    for n in range(0, LENGTH, 2):
        total = (total * 3 + n) % 1009
    assert kernel.run("total, log == ['first', *range(1, 300, 2)]").result == f"({total}, True)"


def test_a_writer_waits_for_the_oldest_of_many_readers(kernel):
    kernel.run("data = [1]")
    kernel.run("%%gputask oldest\ngate()\nseen = sum(data)")
    kernel.run("%%gputask\ngate('later')\nbase = 0")
    queue(kernel, *(f"part_{n} = base + sum(data)" for n in range(LENGTH)))
    kernel.run("%%gputask writer\ndata.append(2)")

    kernel.gates.open("later")
    waiting_for = "__import__('gpucells').task('writer').waiting_for or ''"
    kernel.run(f"assert part_0 == part_{LENGTH - 1} == 1")
    kernel.until(lambda: "oldest" in kernel.look(waiting_for), "the writer to wait for the oldest reader")
    kernel.gates.open()

    assert kernel.run("seen, data").result == "(1, [1, 2])"


def test_cancelling_a_long_chain_leaves_the_notebook_as_it_was(kernel):
    kernel.run("import gpucells\ntotal = -1")
    kernel.run("%%gputask\ngate()\ntotal = 0")
    queue(kernel, *["total += 1"] * LENGTH)

    kernel.run("%gpucancel --all")

    states = f"{{task.state for task in gpucells.tasks()[-{LENGTH + 1}:]}}"
    kernel.until(lambda: kernel.look(states) <= {"cancelled", "skipped"}, "the chain to end")
    assert kernel.look("total") == -1


def test_what_the_oldest_task_will_store_is_known_to_the_newest(kernel):
    kernel.run("import torch\nhooks = {}")
    kernel.run("%%gputask first\ngate()\nhooks['seed'] = lambda: torch.manual_seed(1)")
    for _ in range(40):
        kernel.run("%%gputask --after first\npass")
    kernel.run("%%gputask\nhooks['seed']()\npass")
    kernel.run("%%gputask\ndrawn = torch.rand(1)")
    kernel.gates.open()
    kernel.run("%gpuwait")

    kernel.run("%%gputask first\ngate('again')\nhooks['again'] = lambda: torch.manual_seed(1)")
    kernel.run("%%gputask\nhooks['again']()\npass")
    kernel.run("%%gputask\nin_a_short_queue = torch.rand(1)")
    kernel.gates.open("again")

    assert kernel.run("torch.equal(drawn, in_a_short_queue)").result == "True"


@pytest.mark.parametrize("rng", ["split", "exact"])
def test_tasks_that_never_draw_leave_no_chain_of_generators(fresh_kernel, rng):
    kernel = fresh_kernel
    kernel.run(f"import gc, gpucells\n%config GPUCells.rng = {rng!r}")
    queue(kernel, *["pass"] * LENGTH)
    kernel.until(lambda: kernel.look("all(task.state == 'done' for task in gpucells.tasks())"), "the tasks")

    kept = "sum(type(each).__module__ == 'gpucells.rng.sequence' for each in gc.get_objects())"
    assert 0 < kernel.look(kept) < LENGTH  # each task is dealt four


def test_a_long_queue_draws_what_tasks_in_turn_do(kernel):
    def last_draw(options):
        kernel.run("import random\nrandom.seed(1)")
        kernel.run(f"%%gputask {options}\nfirst = random.random()")
        for _ in range(100):
            kernel.run(f"%%gputask {options}\npass")
            kernel.run("plain = 1")
        kernel.run("%%gputask\ndrawn = random.random()")
        return kernel.run("drawn").result

    in_turn = last_draw("--wait")
    kernel.run("%gpuwait")
    kernel.run("%%gputask blocker\ngate('blocker')")
    assert last_draw("") == in_turn
