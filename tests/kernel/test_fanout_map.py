"""`--map`: items overlap, and yet everything that can be seen of them comes in item order."""

import pytest
from harness.machines import marks, stand_in

# Item i ends only after item i + 1 has got as far as its end.
BACKWARDS = """
import threading
ended = [threading.Event() for _ in range(5)]
ended[4].set()
"""
TWO_GPUS = stand_in("4096,4096")


def finish(kernel, source, **options):
    cell = kernel.run(source, **options)
    kernel.run("%gpuwait")
    return cell


class TestOrder:
    @pytest.mark.parametrize(
        "client", [{}, {"allow_stdin": False}, {"allow_stdin": False, "store_history": False}], ids=str
    )
    def test_every_client_gets_the_output_in_item_order(self, kernel, client):
        kernel.run(BACKWARDS)

        cell = finish(
            kernel,
            """
            %%gputask --map i=range(4) --readonly ended --collect y
            assert ended[i + 1].wait(15)
            print("item", i)
            display(f"old {i}", display_id=True).update(f"new {i}")
            y = i * i
            ended[i].set()
            -i
            """,
            **client,
        )

        shown = "".join(o.get("text") or o.data.get("text/plain", "") for o in cell.outputs)
        assert shown == "".join(f"item {i}\n'new {i}'{-i}" for i in range(4))
        assert kernel.look("y") == [0, 1, 4, 9]

    def test_the_first_item_prints_while_it_runs(self, kernel):
        cell = kernel.run("%%gputask --map i=range(2)\nprint(i)\nmeet()\ngate()")

        kernel.until_reached()
        kernel.until(lambda: cell.stdout.endswith("\n"), "the first item's line")

        assert cell.stdout == "0\n"

    @pytest.mark.parametrize(
        ("write", "read"),
        [
            ("log.append(i)", "log"),
            ("table[i] = i", "list(table)"),
            ("note(i)", "list(seen)"),
            ("with open('log.txt', 'a') as f: f.write(f'{i},')", "list(eval(open('log.txt').read()))"),
        ],
    )
    def test_shared_writes_come_in_item_order(self, kernel, write, read):
        kernel.run(BACKWARDS + "log, table, seen = [], {}, ()\nopen('log.txt', 'w').close()")
        kernel.run("def note(n):\n    global seen\n    seen += (n,)")

        kernel.run(
            f"%%gputask --map i=range(4) --readonly ended\n"
            f"assert ended[i + 1].wait(15)\nended[i].set()\n{write}"
        )

        assert kernel.run(read).result == "[0, 1, 2, 3]"

    def test_items_that_change_only_themselves_overlap(self, kernel):
        kernel.run("rows = [[0], [1], [2]]")

        kernel.run("%%gputask --map row=rows\nrow.append(meet(parties=3))")

        assert kernel.run("rows").result == "[[0, None], [1, None], [2, None]]"

    def test_it_waits_for_its_items_and_keeps_its_inputs(self, kernel):
        kernel.run("k = 10")
        kernel.run("%%gputask\ngate()\nitems = [1, 2]")
        kernel.run("%%gputask --map i=items --collect y\ny = i * k")
        kernel.run("k = items = None")

        kernel.gates.open()

        assert kernel.run("y").result == "[10, 20]"


class TestNames:
    def test_only_collected_names_survive(self, kernel):
        kernel.run("i = scratch = 'mine'")

        finish(
            kernel,
            "%%gputask --map i=range(3) --collect y,i2\nscratch = new = i\nmeet(parties=3)\ny = i2 = scratch",
        )

        assert kernel.look("i, scratch, y, 'new' in globals()") == ("mine", "mine", [0, 1, 2], False)

    @pytest.mark.parametrize("use", ["sum(i for _ in 'a')", "[i for _ in 'a'][0]"])
    def test_nested_scopes_see_their_own_item(self, kernel, use):
        finish(kernel, f"%%gputask --map i=range(3) --collect y\nmeet(parties=3)\ny = {use}")

        assert kernel.look("y, 'i' in globals()") == ([0, 1, 2], False)

    def test_a_function_in_the_body_sees_its_own_item(self, kernel):
        finish(kernel, "%%gputask --map i=range(20) --collect y\ndef f():\n    return i\ny = f()")

        assert kernel.look("y") == list(range(20))

    def test_a_name_that_is_set_to_its_old_value_is_collected(self, kernel):
        kernel.run("best = 1")

        finish(kernel, "%%gputask --map i=range(3) --collect best,i\nbest = max(best, i)")

        assert kernel.look("best, i") == ([1, 1, 2], [0, 1, 2])

    def test_an_item_that_does_not_set_a_collected_name_fails(self, kernel):
        kernel.run("y = 'old'")

        cell = kernel.run("%%gputask --map i=range(3) --collect y --concurrency 1\nif i != 1:\n    y = i")

        assert "`y`, which item 1 did not set" in kernel.until_failed(cell)
        assert kernel.look("y") == [0, None, None]

    def test_items_and_results_are_not_kept_alive(self, kernel):
        kernel.run(
            "import gc, weakref\nclass Thing: pass\n"
            "things = [Thing(), Thing()]\nrefs = list(map(weakref.ref, things))"
        )

        finish(kernel, "%%gputask --map thing=things --collect y\ny = thing")
        kernel.run("del things, y")

        kernel.until(
            lambda: kernel.look("gc.collect() * 0 + sum(bool(r()) for r in refs)") == 0, "no item", 5
        )


class TestItems:
    @pytest.mark.parametrize(
        ("expression", "items"),
        [
            ("[]", []),
            ("iter(())", []),
            ("(n * k for n in range(3))", [0, 2, 4]),
            ("{'a': 1, 'b': k}.items()", [("a", 1), ("b", 2)]),
            ("{k}", [2]),
            ("None, '$k', '#'", [None, "$k", "#"]),
        ],
    )
    def test_any_iterable_will_do(self, kernel, expression, items):
        kernel.run("k = 2")

        finish(kernel, f'%%gputask job --map "v={expression}" --collect y --retries {{k}}\ny = v')

        assert (kernel.look("y"), kernel.state("job")) == (items, "done")

    def test_concurrency_caps_the_items_and_how_far_a_generator_is_read(self, kernel):
        kernel.run("import itertools\ncounter = itertools.count()")

        kernel.run("%%gputask job --map i=counter --concurrency 12\nmeet(parties=12)\ngate()")
        kernel.until_reached()
        kernel.run("%gpucancel job")

        assert (kernel.outcome("job"), kernel.look("next(counter)")) == ("cancelled", 12)

    def test_a_limit_of_one_task_does_not_block_the_items(self, kernel):
        kernel.run("%config GPUCells.max_parallel = 1")

        finish(kernel, "%%gputask --map i=range(3) --gpus 1 --collect y\ny = i")

        assert kernel.look("y") == [0, 1, 2]

    def test_one_bar_shows_the_progress_and_then_goes(self, kernel):
        cell = kernel.run("%%gputask job --map i=range(5)\nif i == 1:\n    gate()")

        kernel.until(lambda: "4 of 5" in cell.text, "the bar")
        assert len(cell.displays) == 1
        kernel.gates.open()
        kernel.run("%gpuwait")

        assert cell.displays == []
        assert kernel.look("[t.name for t in __import__('gpucells').tasks()]") == ["job"]

    def test_output_and_progress_do_not_wait_for_a_slow_generator(self, kernel):
        kernel.run("def slow():\n    yield from range(3)\n    meet(parties=4)\n    gate()")

        cell = kernel.run("%%gputask --map i=slow()\nmeet(parties=4)\nprint(i)")

        kernel.until(lambda: cell.stdout == "0\n1\n2\n" and "3 done" in cell.text, "three items", 10)

    @pytest.mark.parametrize("machine", [pytest.param(TWO_GPUS, marks=marks(TWO_GPUS), id="two")])
    def test_items_spread_over_gpus_and_can_be_copied_there(self, kernels, machine):
        with kernels.lend(machine) as kernel:
            kernel.run("import gpucells, torch\nbatches = [torch.tensor([n]) for n in range(2)]")

            finish(
                kernel,
                "%%gputask job --map b=batches --copy b --device any --gpus 1 --collect y\n"
                "meet()\ny = str(b.device), b.item()",
            )

            assert kernel.look("sorted(d for d, _ in y), [n for _, n in y]") == (["cuda:0", "cuda:1"], [0, 1])
            assert (
                kernel.look("[(t.name, t.nbytes) for t in gpucells.task('job').transfers]") == [("b", 8)] * 2
            )


class TestSeeds:
    @pytest.mark.parametrize("rng", ["split", "exact"])
    def test_draws_depend_on_the_seed_and_the_index_alone(self, kernel, rng):
        kernel.run(f"import random, numpy, torch\n%config GPUCells.rng = '{rng}'")

        def draws(seed, options, **client):
            kernel.run(f"random.seed({seed}); numpy.random.seed({seed}); torch.manual_seed({seed});")
            body = "y = random.random(), numpy.random.rand(), torch.rand(1).item()"
            finish(kernel, f"%%gputask --collect y {options}\n{body}", **client)
            return kernel.look("y")

        first = draws(0, "--map i=range(4)")

        assert len({number for item in first for number in item}) == 12
        assert draws(0, "--map i=range(10,16) --concurrency 1", allow_stdin=False)[:4] == first
        assert not set(draws(1, "--map i=range(4)")) & set(first)


class TestFailing:
    @pytest.mark.parametrize("allow_stdin", [True, False])
    def test_the_first_failure_cancels_the_rest(self, kernel, allow_stdin):
        cell = kernel.submit(
            """
            %%gputask job --map i=range(1000) --concurrency 3 --collect y
            print(i)
            meet(parties=3)
            y = 1 / (i - 1)
            gate()
            """,
            allow_stdin=allow_stdin,
        )

        assert kernel.outcome("job") == "failed"
        assert "ZeroDivisionError" in kernel.until_failed(cell)
        assert (len(cell.errors), cell.stdout) == (1, "0\n1\n")
        assert "item 1 (i=1)" in cell.traceback
        assert "----> 4" in cell.traceback
        assert kernel.look("'y' in globals()") is False

    def test_a_cell_that_needs_a_failed_map_does_not_run(self, kernel):
        kernel.run("y = 'old'")
        kernel.run("%%gputask job --map i=range(3) --collect y\ny = 1 / i")

        assert "item 0" in kernel.fail("print(y)").error

    def test_cancelling_stops_running_and_queued_items(self, kernel):
        cell = kernel.run(
            "%%gputask job --map i=range(9) --gpus 0.5 --concurrency 4\nprint(i)\nmeet()\ngate()"
        )
        kernel.until_reached()

        kernel.run("%gpucancel job")

        assert kernel.outcome("job") == "cancelled"
        assert "cancelled" in kernel.until_failed(cell)
        assert (len(cell.errors), cell.stdout) == (1, "0\n1\n")
        finish(kernel, "%%gputask --gpus 1\npass")

    def test_stop_cancels_a_blocking_map_inside_its_generator(self, kernel):
        cell = kernel.send("%%gputask job --map i=iter(gate,0) --wait\npass")
        kernel.until_reached()

        kernel.interrupt()

        assert "cancelled" in kernel.wait(cell).error

    @pytest.mark.parametrize(
        ("expression", "mentioned"),
        [("5", ["--map", "int"]), ("nowhere", ["nowhere"]), ("(1 // n for n in (1, 0))", ["ZeroDivision"])],
    )
    def test_a_bad_expression_fails_without_showing_internals(self, kernel, expression, mentioned):
        cell = kernel.run(f'%%gputask job --map "v={expression}"\npass')

        error = kernel.until_failed(cell)

        assert all(word in error for word in mentioned)
        assert "fanout" not in cell.traceback

    def test_an_error_in_a_generator_shows_only_its_frames(self, kernel):
        kernel.run("def broken():\n    yield 1\n    raise OSError('no more')")

        cell = kernel.run("%%gputask --map v=broken()\nprint(v)")

        assert "no more" in kernel.until_failed(cell)
        assert cell.stdout == "1\n"
        assert "broken" in cell.traceback
        assert "fanout" not in cell.traceback


class TestFinishedItemsAreKept:
    @pytest.mark.parametrize(
        ("options", "trouble", "state"),
        [("", "gate(); 1 / 0", "failed"), ("--timeout 2s", "gate()", "failed"), ("", "gate()", "cancelled")],
    )
    def test_with_none_for_the_others(self, kernel, options, trouble, state):
        source = (
            f"%%gputask job --map i=range(3) --collect y,z {options}\nz = -i\nif i == 1:\n    {trouble}\n"
        )
        cell = kernel.run(source + "print(i)\ny = i")
        kernel.until(lambda: "2 of 3" in cell.text or cell.error, "two items")

        if state == "cancelled":
            kernel.run("%gpucancel job")
        elif not options:
            kernel.gates.open()

        assert (kernel.outcome("job"), kernel.look("y, z")) == (state, ([0, None, 2], [0, None, -2]))
        assert kernel.until_failed(cell) and cell.stdout == "0\n2\n"

    @pytest.mark.parametrize(
        ("items", "kept"),
        [
            ("[1,2,0,4]", [4, 2, None, None]),
            ("iter([1,2,0,4])", [4, 2, None]),
            ("range(2,-10**12,-1)", [2, 4, None]),
            ("map(int,'12x')", [4, 2]),
        ],
    )
    def test_the_failure_is_raised_once_and_then_they_can_be_used(self, kernel, items, kept):
        kernel.run(f'%%gputask --map "i={items}" --collect y --concurrency 1\ny = 4 // i')

        assert "TaskFailed" in kernel.fail("y").error
        assert kernel.run("y").result == str(kept)

    def test_also_under_a_name_that_a_function_reads(self, kernel):
        kernel.run("def twice():\n    return 2 * y")

        kernel.fail("%%gputask --map i=[1,0] --collect y --wait\ny = 1 // i\ntwice()")

        assert kernel.look("y") == [1, None]

    def test_a_run_that_finishes_nothing_leaves_the_last_results(self, kernel):
        kernel.run("y = [1, 2]")

        kernel.fail("%%gputask --map i=[0,0] --collect y --wait\ny = 1 // i")

        assert kernel.look("y") == [1, 2]

    def test_keep_going_runs_the_rest_and_names_every_failure(self, kernel):
        cell = kernel.fail(
            "%%gputask --map i=[1,0,2,None,4] --collect y --keep-going --concurrency 2 --wait\n"
            "print(i)\ny = 4 // i"
        )

        assert kernel.look("y") == [4, None, 2, None, 1]
        assert "ZeroDivisionError" in cell.error and cell.stdout == "1\n0\n2\nNone\n4\n"
        assert all(
            part in cell.traceback for part in ["item 1 (i=0)", "TypeError", "item 3 (i=None)", "----> 3"]
        )

    def test_keep_going_frees_a_failed_item_and_cancelling_does_not_hide_it(self, kernel):
        kernel.run("import weakref\nclass Model: pass\nrefs = []\ndef fit(model, i): gate() if i else 1 / 0")
        kernel.run(
            "%%gputask job --map i=range(2) --keep-going --concurrency 1\n"
            "model = Model()\nrefs.append(weakref.ref(model))\nfor epoch in range(2):\n    fit(model, i)"
        )
        kernel.until_reached()
        assert kernel.look("[ref() is None for ref in refs]") == [True, False]

        kernel.run("%gpucancel job")

        assert "ZeroDivisionError" in kernel.fail("%gpuwait").error


@pytest.mark.parametrize(
    ("options", "mentioned"),
    [
        ("--map range(3)", ["v=EXPR"]),
        ("--map v=", ["v=EXPR"]),
        ("--map v=[1, 2", ["not a Python expression"]),
        ("--map a=x --map b=x", ["twice", "product"]),
        ("--map v=x --scatter x", ["--map", "--scatter"]),
        ("--map v=x --collect rn", ["`rn`", "`ran`"]),
        ("--map v=x --concurrency 0", ["--concurrency", "1 to 512"]),
        ("--map v=x --concurrency -2", ["--concurrency", "-2"]),
        ("--concurrency 2", ["needs --map"]),
        ("--keep-going", ["--keep-going needs --map"]),
        ("--scatter x --device cuda:1", ["--scatter", "--device"]),
        ("--scatter x --gpus 2", ["--scatter"]),
        ("--scatter x --copy x", ["--copy"]),
        ("--scatter x[0]", ["x[0]"]),
        ("--mem -1GiB", ["--mem", "-1GiB", "512MiB"]),
        ("--mem=-1GiB", ["-1GiB"]),
        ("--mem 512", ["512MiB"]),
        ("--mem 101%", ["101%"]),
        ("--mem-limit -.5G", ["--mem-limit", "-.5G"]),
        ("--mem 2GiB --mem-limit 1GiB", ["--mem-limit"]),
        ("--gpus -1/2", ["--gpus", "-1/2"]),
        ("--gpus -0.5", ["-0.5"]),
        ("--gpus 1.5", ["1.5"]),
        ("--gpus 1/0", ["1/0"]),
        ("--gpus nan", ["nan"]),
        ("--gpus 0.00000001", ["0.00000001"]),
        ("--timeout -5s", ["--timeout", "-5s", "90s"]),
        ("--timeout 0", ["90s"]),
        ("--timeout soon", ["soon"]),
        ("--retries -1", ["--retries", "-1"]),
        ("--retries 1.5", ["1.5"]),
    ],
)
def test_a_bad_request_is_named_and_nothing_runs(kernel, options, mentioned):
    kernel.run("import gpucells\nx = [1]")

    error = kernel.fail(f"%%gputask {options}\nran = True").error

    assert all(word in error for word in ["UsageError", *mentioned]), error
    assert kernel.look("len(gpucells.tasks())") == 0
