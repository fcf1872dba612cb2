"""A task that queues for room names who holds it, and memory is put down to its real holder."""

import re

import pytest
from harness.machines import marks, stand_in
from harness.tasks import MIB, failure, finish, hold, now, start, until_split, why

TWO_GPUS = stand_in("4096,4096")
pytestmark = marks(TWO_GPUS)
CORE = "gpucells.jupyter.extension.session.runtime.core"
TOOLS = """
    import gpucells, sys, torch
    def block(mib, device="cuda"):
        return torch.empty(mib << 18, device=device)
    sys.last_traceback = None
"""


@pytest.fixture
def kernel(kernels):
    with kernels.lend(TWO_GPUS) as kernel:
        kernel.run(TOOLS)
        yield kernel


def until_shown(kernel, cell, text):
    try:
        kernel.until(lambda: text in cell.text, text, 20)
    except TimeoutError as error:
        error.add_note(cell.text)
        raise


def waiting_for(kernel, name):
    return kernel.look(f"gpucells.task({name!r}).waiting_for")


def device(kernel, name):
    return kernel.look(f"gpucells.task({name!r}).device")


def largest(kernel):
    """Sizes in MiB, by the words of `%gpudash`."""
    section = kernel.run("%gpudash --text").text.partition("Largest variables")[2].partition("\n\n")[0]
    return {who: int(size) for who, size in re.findall(r"^  (.+?) +cuda:0 +(\d+) MiB", section, re.M)}


class TestQueues:
    def test_memory_and_its_holders_stay_current(self, kernel):
        kernel.run("data, more = block(900), block(600)")
        hold(kernel, "a", "--mem 1GiB", "x = block(100)\ngate('a')\ny = block(200)\ngate('again')")
        cell = start(kernel, "b --mem 2GiB")
        until_shown(
            kernel, cell, "held by task 'a' (1 GiB reserved, 100 MiB in use), `data` (900 MiB), `more`"
        )
        assert re.search(r"memory on cuda:0 \(needs 2 GiB, 1\.[23] GiB free\)", cell.text)

        kernel.run("del more")
        kernel.gates.open("a")
        line = "(1 GiB reserved, 300 MiB in use), `data` (900 MiB) and CUDA itself and other processes ("
        until_shown(kernel, cell, line)
        assert re.search(r"needs 2 GiB, 1\.[89] GiB free", cell.text)
        assert line in " ".join(kernel.run("%gputasks").text.split())
        assert line in kernel.run("%gpudash --text").text
        assert "    task 'a': 1 GiB reserved, 300 MiB in use\n    `data`: 900 MiB\n" in why(kernel, "b")

        kernel.gates.open("again")
        assert kernel.outcome("b") == "done"
        assert "At first that was held by task 'a'." in why(kernel, "b")

    def test_a_share_passes_from_holder_to_holder(self, kernel):
        hold(kernel, "a", "--gpus 0.5")
        hold(kernel, "sweep", "--gpus 0.25 --map i=range(2)")
        kernel.until(lambda: now(kernel)["runs"][1]["task"]["peak_bytes"] is not None, "the items")
        start(kernel, "b --gpus 0.5", "gate('b')")
        cell = start(kernel, "c --gpus 0.5")
        until_shown(kernel, cell, "(needs 0.5), held by task 'a' (0.5) and 2 items of task 'sweep' (0.5)")
        kernel.gates.open("a")
        until_shown(kernel, cell, "held by 2 items of task 'sweep' (0.5) and task 'b' (0.5)")

    def test_the_reason_changes_even_behind_the_head_of_the_queue(self, kernel):
        hold(kernel, "large", "--mem 3GiB --gpus 0.25")
        for name in "bc":
            start(kernel, f"{name} --mem 2GiB --gpus 0.5")
        assert waiting_for(kernel, "c").startswith("memory on cuda:0")
        hold(kernel, "wide", "--gpus 0.75")
        assert waiting_for(kernel, "c").endswith("held by task 'wide' (0.75) and task 'large' (0.25)")

    def test_with_a_choice_it_names_the_holders_of_each_gpu(self, kernel):
        hold(kernel, "a", "--gpus 1")
        hold(kernel, "b", "--gpus 1 --device cuda:1")
        cell = start(kernel, "c --gpus 1 --device any")
        until_shown(kernel, cell, "task 'a' (1); or for a share of cuda:1 (needs 1), held by task 'b' (1)")
        assert device(kernel, "c") == "any"
        kernel.gates.open("b")
        assert (kernel.outcome("c"), device(kernel, "c")) == ("done", "cuda:1")

    def test_multiprocessors_and_places(self, kernel):
        hold(kernel, "a", "--sms 60")
        start(kernel, "b --sms 60")
        assert re.fullmatch(r"multiprocessors on .*, held by task 'a' \(\d\d%\)", waiting_for(kernel, "b"))
        kernel.run("%config GPUCells.max_parallel = 1")
        start(kernel, "c")
        assert waiting_for(kernel, "c") == "a place under max_parallel, held by task 'a'"

    def test_the_earlier_task_that_needs_the_memory_is_named(self, kernel):
        hold(kernel, "source", body="x = 1")
        start(kernel, "first --mem 3GiB", "y = x")
        start(kernel, "second --mem 3GiB", "print('began')\nz = y")
        assert "which task 'first' needs first" in waiting_for(kernel, "second")

    def test_a_long_queue_shares_one_search_for_holders(self, kernel):
        kernel.run(f"""
            from unittest import mock
            spy = {CORE}.scheduler.holders = mock.Mock(wraps={CORE}.scheduler.holders)
        """)
        hold(kernel, "a", "--gpus 1")
        kernel.run("for n in range(40): get_ipython().run_cell_magic('gputask', f'q{n} --gpus 1', 'pass')")
        _, reasons, searches = kernel.look(
            "spy.reset_mock(), {task.waiting_for for task in gpucells.tasks()[1:]}, spy.call_count"
        )
        assert reasons == {"a share of cuda:0 (needs 1), held by task 'a' (1)"}
        assert searches <= 1

    @pytest.mark.slow
    def test_workers_and_their_copies_are_named(self, kernel):
        kernel.run("data = block(500, 'cuda:1')")
        finish(kernel, "reader", "--backend process --device cuda:0", "first = data[:1].cpu()")
        hold(kernel, "a", "--mem 2GiB")
        start(kernel, "b --mem 2GiB")
        story = why(kernel, "b")
        assert re.search(r"CUDA itself, \d workers? and other processes: ", story)
        assert "    copies that workers keep: 500 MiB\n" in story


class TestFigures:
    def test_graphs_closures_and_tracebacks_are_named(self, kernel):
        kernel.run("""
            class Keep(torch.autograd.Function):
                @staticmethod
                def forward(ctx, x):
                    ctx.save_for_backward(block(20))
                    ctx.extra = block(10)
                    return x.clone()
            def make():
                hidden = block(200)
                return lambda: hidden
            def fail(mib):
                local = block(mib)
                raise ValueError
            loss = None
            weight = block(50).requires_grad_()
            loss = Keep.apply(weight.exp().exp().sum())
            step = make()
            try:
                fail(300)
            except ValueError as caught:
                error = caught
            torch.kept_for_this_test = block(70)
        """)
        kernel.fail("fail(400)")
        try:
            found = largest(kernel)
            assert found.pop("other objects in the kernel") in range(70, 100)  # and a workspace, perhaps
            assert found == {
                "the traceback of the last error": 400,
                "the traceback of error": 300,
                "the closure of step": 200,
                "the autograd graph of loss": 130,
                "weight": 50,
            }
            assert now(kernel)["devices"][0]["other_bytes"] < 300 * MIB
            report = failure(kernel, "a", body="block(4000)")
            assert "\n  the autograd graph of `loss`: 130 MiB\n" in report
            assert "\n  other objects in the kernel: " in report
        finally:
            kernel.run("del torch.kept_for_this_test")
            kernel.fail("1 / 0")

    def test_a_graph_is_not_read_during_a_backward_pass(self, kernel):
        kernel.run("""
            weight = block(50).requires_grad_()
            loss = weight.exp().exp().sum()
            loss.register_hook(lambda gradient: gate("backward") and None)
        """)
        assert largest(kernel)["the autograd graph of loss"] == 100
        kernel.run("""
            import threading
            other = weight.exp().sum()
            thread = threading.Thread(target=loss.backward)
            thread.start()
        """)
        kernel.until_reached("backward")
        during = largest(kernel)
        kernel.gates.open("backward")
        kernel.run("thread.join()")
        after = largest(kernel)
        assert during["the autograd graph of loss"] == 100  # as it was last seen
        assert "the autograd graph of other" not in during
        assert after["the autograd graph of other"] == 50
        assert "the autograd graph of loss" not in after

    def test_only_one_object_under_two_names_is_shown_as_equal(self, kernel):
        kernel.run("""
            model = torch.nn.ParameterList([block(40)])
            opt, net = torch.optim.SGD(model.parameters(), lr=1), model
            loss = model[0].sum()
        """)
        assert largest(kernel)["model = net (shared with opt)"] == 40

    def test_every_device_of_a_task_is_shown(self, kernel):
        kernel.run("rows = torch.zeros(4)")
        for name, options in {
            "both": "--gpus 2",
            "shards": "--scatter rows",
            "items": "--gpus 1 --device any --map i=range(2)",
        }.items():
            body = f"{'' if name == 'both' else 'meet()'}\ngate({name!r})"
            until_shown(kernel, start(kernel, f"{name} {options}", body), "running on cuda:0, cuda:1")
            kernel.gates.open(name)
            assert (kernel.outcome(name), device(kernel, name)) == ("done", "cuda:0, cuda:1")
        finish(kernel, "one", "--device any --map i=range(1)")
        assert device(kernel, "one") == "cuda:0"

    def test_items_that_took_turns_with_memory_are_not_each_charged_for_it(self, kernel):
        """With many tensors the allocator's log overflows, and a snapshot is too dear to take at once."""
        kernel.run("from gpucells.cuda.memory import meters\nusual = meters._FEW_BLOCKS")
        many = "[torch.empty(1, device='cuda') for _ in range(600)]"
        body = f"x = block(100)\ngate('full')\nkept = {many}\nx = block(1)\nkept += {many}\ngate('end')"
        start(kernel, "wide --map i=range(4)", body)
        until_split(kernel, 0, tasks=400, variables=0)
        kernel.look(
            f"setattr(meters, '_FEW_BLOCKS', 0), setattr({CORE}.budget.meters, '_snapshot_after', 1e18)"
        )
        try:
            kernel.gates.open("full")
            until_split(kernel, 0, tasks=4, variables=0)
            assert now(kernel)["runs"][0]["current_bytes"] < 5 * MIB
        finally:
            kernel.look("setattr(meters, '_FEW_BLOCKS', usual)")
