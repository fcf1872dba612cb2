"""Long queues are indexed and summarised for speed, which must lose no order."""

import random

import pytest

pytestmark = pytest.mark.slow
LENGTH = 300
FEW_THREADS = "from gpucells.scheduler import machine as m\nm.MOST_THREADS, m.MOST_FOR_WAITING = 24, 12"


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


COUNT_TRACES = """
    from gpucells.analysis.interpreter import tracer
    def count_traces(trace=tracer.trace, count=__import__("itertools").count()):
        tracer.trace = lambda *given: (next(count), trace(*given))[1]
        return count
    __import__("builtins").traces = count_traces()
    del tracer, count_traces
"""


@pytest.mark.parametrize(
    "body",
    [
        "value = {n}\nresults[{n}] = value",
        "results[{n}] = len(results) - 1",
        "value = {n}\nresults[value] = len(results) - 1",
        "results[{n}] = len(results) - len(pending)",
    ],
    ids=["stores", "reads first", "reads last", "pending input"],
)
def test_draining_behind_a_plain_cell_traces_each_task_a_few_times(fresh_kernel, body):
    kernel, length = fresh_kernel, 150
    kernel.run(COUNT_TRACES + "    results = {}")
    kernel.run("%%gputask\ngate()\nresults[-1] = -1\npending = [0]")
    queue(kernel, *(body.format(n=n) for n in range(length)))

    plain = kernel.send(f"list(results.items()) == [(n, n) for n in range(-1, {length})]")
    kernel.until(lambda: "Waiting" in plain.text, "the plain cell to wait")
    kernel.gates.open()

    assert kernel.wait(plain).result == "True"
    assert kernel.look("next(traces)") < 7 * length


def test_a_task_that_has_not_begun_holds_no_thread_and_says_why_it_waits(fresh_kernel):
    kernel = fresh_kernel
    kernel.run("import gpucells, threading\nlog = []")
    kernel.run("%%gputask first\ngate()\nlog.append(-1)")
    queue(kernel, *(f"log.append({n})" for n in range(100)))
    kernel.run("%%gputask last\nlog.append(100)")
    kernel.run("%%gputask cancelled\nlog.append(101)")

    reason = "gpucells.task('last').waiting_for or ''"
    kernel.until(lambda: "`log`" in kernel.look(reason), "the reason")
    assert kernel.look("threading.active_count()") < 50
    kernel.run("%gpucancel cancelled")
    assert kernel.outcome("cancelled") == "cancelled"
    kernel.gates.open()

    assert kernel.outcome("last") == "done"
    assert kernel.look("log") == list(range(-1, 101))


@pytest.mark.parametrize("wait", ["log.append(value)", "log_{n} = random.random()"])
def test_tasks_that_wait_part_way_leave_threads_for_one_that_need_not(fresh_kernel, wait):
    kernel = fresh_kernel
    kernel.run(FEW_THREADS)
    kernel.run("import random\nrandom.seed(0)\nlog = []")
    kernel.run("%%gputask\ngate()\nlog.append(random.random())")
    queue(kernel, *(f"value = {n}\n{wait.format(n=n)}" for n in range(60)))

    assert kernel.run("%%gputask --wait\n6 * 7").result == "42"
    kernel.gates.open()

    draws = random.Random(0)
    first = draws.random()
    if "random" in wait:
        assert kernel.run("log_59").result == repr([draws.random() for _ in range(60)][-1])
    else:
        assert kernel.run(f"log == {[first, *range(60)]}").result == "True"


def test_later_tasks_that_wait_part_way_keep_no_thread_from_the_one_they_wait_for(fresh_kernel):
    kernel = fresh_kernel
    kernel.run(FEW_THREADS)
    queue(kernel, "gate('oldest')", "gate('x')\nx = 1", "gate('z')\nz = 2")
    kernel.run("%%gputask needed\nw = x\ngate('part-way')\ny = w + z")
    queue(kernel, *(f"value = {n}\nsum_{n} = value + y" for n in range(20)), *["gate('newest')"] * 3)

    kernel.gates.open("x")
    kernel.until_reached("part-way")
    kernel.gates.open("part-way")
    kernel.gates.open("z")

    assert kernel.run("sum_19").result == "22"


class TestGuessesAtInputs:
    def traces_after(self, kernel, first, second):
        """How often the second is traced once the first has ended."""
        kernel.run(COUNT_TRACES + "    import time\n    table, shared = {1: [], 2: []}, []")
        kernel.run(f"%%gputask\ngate()\n{first}")
        kernel.run(f"%%gputask second\n{second}")
        before = kernel.look("next(traces)")
        kernel.gates.open()
        assert kernel.outcome("second") == "done"
        return kernel.look("next(traces)") - before - 1

    def test_the_first_trace_is_kept_if_numbers_came(self, fresh_kernel):
        assert self.traces_after(fresh_kernel, "x = time.monotonic(), None", "y = x[0] + 1") == 0

    @pytest.mark.parametrize(
        ("first", "second"),
        [("x = 1, shared", "y = len(x[1])"), ("x = len(shared) + 1", "table[x].append(0)")],
        ids=["an alias", "a key"],
    )
    def test_it_is_traced_again_if_that_may_tell_more(self, fresh_kernel, first, second):
        assert self.traces_after(fresh_kernel, first, second) == 1


def test_tasks_far_back_meet_once_their_claims_have_shrunk(kernel):
    kernel.run("models = [[], [], [], []]")
    kernel.run("%%gputask\ngate('first')\nbase = 0")
    queue(kernel, *(f"part_{n} = base" for n in range(35)), "gate()\nmodels.append([])")
    queue(kernel, *(f"models[{n}].append({n})\nmeet(parties=4)" for n in range(4)))

    kernel.gates.open()

    assert kernel.run("models").result == "[[0], [1], [2], [3], []]"
    kernel.gates.open("first")
