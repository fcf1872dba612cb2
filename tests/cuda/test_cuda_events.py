"""Events and holds. `busy` delays one stream, so that a missing event or hold gives a wrong value.

The basic form of each is a case in cases/core.txt, which also runs on a real GPU:

    event, plain cell to task          cuda-orders-device-work
    event, task to task                cuda-new-tensor-reaches-another-stream (read after write)
                                       cuda-writer-waits-for-slow-reader (write after read)
    event, task to plain cell          cuda-orders-device-work, cuda-plain-writer-waits-for-slow-reader
    a task's hold                      cuda-freed-input-is-not-reused, cuda-freed-item-is-not-reused
    a plain cell's hold                cuda-freed-result-is-not-reused

Where two tasks `meet`, it is to put them on different streams: one stream would order them by itself.
"""

import pytest
from harness.tasks import VALUES, needs_cupy, run_all

OVERWRITE_FREED_MEMORY = "junk = [torch.tensor([666]).cuda() for _ in range(8)]"


class TestEvents:
    def test_a_task_writes_after_a_slow_plain_reader(self, gpu_kernel):
        result = run_all(
            gpu_kernel,
            VALUES,
            "busy(0.6)\nold = x.clone()",
            "%%gputask\nx.copy_(two);",
            "old.item(), x.item()",
        )

        assert result == "(1, 2)"

    def test_the_later_of_two_writers_wins(self, gpu_kernel):
        result = run_all(
            gpu_kernel,
            VALUES,
            "%%gputask\nmeet()\nbusy(0.6)\nx.copy_(two);",
            "%%gputask\nmeet()\nx.copy_(three);",
            "%gpuwait",
            "x.item()",
        )

        assert result == "3"

    def test_a_write_through_a_view_is_waited_for(self, gpu_kernel):
        result = run_all(
            gpu_kernel,
            VALUES + "\nview = x[:1]",
            "%%gputask\nmeet()\nbusy(0.6)\nview.copy_(two);",
            "%%gputask\nmeet()\nseen = x.item()",
            "seen",
        )

        assert result == "2"

    def test_a_plain_cell_reads_after_a_slow_task(self, gpu_kernel):
        result = run_all(gpu_kernel, VALUES, "%%gputask\nbusy(0.6)\nx.copy_(two);", "x.item()")

        assert result == "2"

    def test_work_queued_before_a_failure_is_waited_for(self, gpu_kernel):
        gpu_kernel.run(VALUES)
        gpu_kernel.run("%%gputask\nbusy(0.6)\nx.copy_(two)\n1 / 0")
        gpu_kernel.fail("x")

        assert gpu_kernel.run("x.item()").result == "2"

    def test_after_waits_until_the_device_is_done(self, gpu_kernel):
        # A pinned buffer is written when the stream gets there, and the host reads it with no further wait.
        result = run_all(
            gpu_kernel,
            VALUES + "\nimport ctypes\nhost = torch.tensor([0]).pin_memory()\naddress = host.data_ptr()",
            "%%gputask first\nbusy(0.6)\nhost.copy_(two, non_blocking=True);",
            "%%gputask --after first\nseen = ctypes.c_int64.from_address(address).value",
            "seen",
        )

        assert result == "2"

    def test_an_unrelated_task_does_not_wait_for_a_busy_stream(self, gpu_kernel):
        result = run_all(
            gpu_kernel,
            VALUES,
            "%%gputask\nbusy(2)\nmeet('queued')\nmeet('read')\nidle = torch.cuda.current_stream().query()",
            "%%gputask\nmeet('queued')\nseen = two.item()\nmeet('read')",
            "seen, idle",
        )

        assert result == "(2, False)"

    @pytest.mark.slow
    def test_a_task_may_be_the_first_to_import_torch(self, fresh_gpu_kernel):
        result = run_all(
            fresh_gpu_kernel,
            """
            %%gputask
            import torch
            x, two = torch.tensor([1]).cuda(), torch.tensor([2]).cuda()
            stream = torch.cuda.current_stream().cuda_stream
            busy(0.6)
            x.copy_(two);
            """,
            "x.item(), stream != 0",
        )

        assert result == "(2, True)"


class TestHolds:
    @pytest.mark.parametrize(
        ("setup", "read_and_drop"),
        [
            ("box = x", "y = box.clone(); del box"),
            ("box = x", "box = y = box.clone()"),
            ("box = {'inner': [x]}", "y = box.pop('inner')[0].clone()"),
            ("box = types.SimpleNamespace(item=x)", "y = box.item.clone(); box.item = None"),
            ("box = [x]\ndef take(): return box.pop().clone()", "y = take()"),
        ],
        ids=["deleted", "rebound", "nested", "attribute", "in-a-function"],
    )
    def test_an_input_that_the_task_drops_is_not_reused(self, gpu_kernel, setup, read_and_drop):
        result = run_all(
            gpu_kernel,
            f"import torch, types\nx = torch.tensor([1]).cuda()\n{setup}\ndel x",
            f"%%gputask\nbusy(0.8)\n{read_and_drop}\nmeet()",
            f"meet()\n{OVERWRITE_FREED_MEMORY}",
            "y.item()",
        )

        assert result == "1"

    def test_the_hold_ends_with_the_work(self, gpu_kernel):
        run_all(
            gpu_kernel,
            VALUES + "\nimport weakref\nref = weakref.ref(x)",
            "%%gputask\nbusy(0.3)\ny = x.clone()",
            "z = x.clone()\ndel x",
        )

        gpu_kernel.until(lambda: gpu_kernel.look("ref() is None"), "the tensor to be freed", seconds=10)
        assert gpu_kernel.run("y.item(), z.item()").result == "(1, 1)"


@needs_cupy
class TestCuPy:
    ARRAYS = "import nogpu_cupy, cupy, torch\nx, two = cupy.asarray([1]), cupy.asarray([2])"

    def test_its_work_is_ordered_between_tasks(self, gpu_kernel):
        result = run_all(
            gpu_kernel,
            self.ARRAYS,
            "%%gputask\nmeet()\nbusy(0.6)\ncupy.copyto(x, two)",
            "%%gputask\nmeet()\nseen = x.get().tolist()",
            "seen",
        )

        assert result == "[2]"

    def test_a_freed_array_is_not_reused(self, gpu_kernel):
        result = run_all(
            gpu_kernel,
            self.ARRAYS + "\nbag = [x]\ny = cupy.asarray([0])\ndel x",
            "%%gputask\nbusy(0.8)\ncupy.copyto(y, bag.pop())\nmeet()",
            "meet()\njunk = [cupy.asarray([666]) for _ in range(8)]",
            "y.get().tolist()",
        )

        assert result == "[1]"

    @pytest.mark.slow
    def test_it_shares_the_stream_when_the_task_imports_it(self, fresh_gpu_kernel):
        result = run_all(
            fresh_gpu_kernel,
            VALUES,
            """
            %%gputask
            import nogpu_cupy, cupy
            shared = cupy.cuda.get_current_stream().ptr == torch.cuda.current_stream().cuda_stream != 0
            array = cupy.from_dlpack(x)
            busy(0.6)
            x.copy_(two)
            seen = array.get().tolist()
            """,
            "shared, seen, cupy.cuda.get_current_stream().ptr",
        )

        assert result == "(True, [2], 0)"


class TestThreads:
    def test_a_thread_that_a_task_starts_uses_its_stream(self, gpu_kernel):
        result = run_all(
            gpu_kernel,
            VALUES + "\nimport threading",
            """
            %%gputask
            seen = []
            busy(0.6)
            x.copy_(two)
            reader = threading.Thread(target=lambda: seen.append(x.item()))
            reader.start(); reader.join()
            """,
            "seen",
        )

        assert result == "[2]"

    def test_an_existing_pool_uses_its_stream_only_for_its_work(self, gpu_kernel):
        result = run_all(
            gpu_kernel,
            VALUES + "\nfrom concurrent.futures import ThreadPoolExecutor",
            "pool = ThreadPoolExecutor(1)\npool.submit(int).result();",
            "%%gputask\nbusy(0.6)\nx.copy_(two)\nseen = pool.submit(x.item).result()",
            "seen, pool.submit(torch.cuda.current_stream).result().cuda_stream",
        )

        assert result == "(2, 0)"

    def test_backward_stays_on_the_task_s_thread(self, gpu_kernel):
        result = run_all(
            gpu_kernel,
            "import threading, torch",
            """
            %%gputask
            threads = [threading.get_ident()]
            w = torch.zeros(4, device="cuda", requires_grad=True)
            w.register_hook(lambda grad: threads.append(threading.get_ident()))
            (w * 2).sum().backward()
            """,
            "len(threads), len(set(threads))",
        )

        assert result == "(2, 1)"


def test_training_side_by_side_neither_copies_nor_stops_the_device(stand_in_kernel):
    train = """
        %%gputask --seed 0
        model = torch.nn.Linear(64, 8, device="cuda")
        meet()
        model(X).sum().backward()
        {0} = model.weight.grad
        {0}_stream = torch.cuda.current_stream().cuda_stream
    """
    run_all(
        stand_in_kernel,
        "import torch\nX = torch.zeros(4096, 64, device='cuda')\ncalls();",
        train.format("a"),
        train.format("b"),
        "total = a + b",
    )

    calls = stand_in_kernel.look("calls()")

    assert [c for c in calls if "DeviceSynchronize" in c["call"] or c["kind"] in ("H2D", "D2H", "D2D")] == []
    streams = {c["stream"] for c in calls if c["kind"] == "kernel"}
    assert streams == {0, *stand_in_kernel.look("a_stream, b_stream")}
    assert len(streams) == 3


@pytest.mark.slow
def test_a_sticky_error_fails_every_gpu_task_and_hangs_nothing(fresh_gpu_kernel):
    kernel = fresh_gpu_kernel
    kernel.run(VALUES)
    kernel.run("%%gputask bystander\ny = x.clone()\ngate()")
    kernel.until_reached()

    kernel.run("%%gputask broken\ntorch._assert_async(torch.tensor(False, device='cuda'))")
    assert kernel.outcome("broken") == "failed"
    kernel.gates.open()

    assert kernel.outcome("bystander") == "failed"
    kernel.fail("%gpuwait")
    later = kernel.submit("%%gputask later\nz = two.clone()")
    assert "restart" in kernel.until_failed(later).lower()
    assert kernel.run("6 * 7").result == "42"


class TestArithmetic:
    def test_a_chain_of_tasks_computes_what_plain_cells_do(self, real_gpu_kernel):
        result = run_all(
            real_gpu_kernel,
            "import torch\nx = torch.ones(2048, 2048, device='cuda')",
            "%%gputask\nmeet(parties=3)\nbusy(0.3)\ny = x @ x",
            "%%gputask\nmeet(parties=3)\nz = y + x",
            "%%gputask\nmeet(parties=3)\nx.mul_(5);",
            "[t.unique().tolist() for t in (x, y, z)]",
        )

        assert result == "[[5.0], [2048.0], [2049.0]]"

    def test_two_models_learn_from_one_tensor(self, real_gpu_kernel):
        train = """
            %%gputask
            w = torch.zeros(8, device="cuda", requires_grad=True)
            optimizer = torch.optim.SGD([w], lr=0.1)
            meet()
            for step in range(200):
                optimizer.zero_grad()
                (X @ w - {target} * X.sum(1)).square().mean().backward()
                optimizer.step()
            learned_{target} = w.detach()
        """
        result = run_all(
            real_gpu_kernel,
            "import torch\nX = torch.randn(4096, 8, device='cuda')",
            train.format(target=2),
            train.format(target=3),
            "[w.round(decimals=2).unique().tolist() for w in (learned_2, learned_3)]",
        )

        assert result == "[[2.0], [3.0]]"


def test_a_name_that_turns_out_to_come_from_another_task_waits_for_its_stream(gpu_kernel):
    run_all(
        gpu_kernel,
        VALUES,
        "%%gputask\nmeet()\nbusy(0.6)\nbest = two.clone()",
        "%%gputask\nmeet()\nif len('ab') > 5:\n    best = three\nseen = best.clone()",
    )
    assert gpu_kernel.run("seen.item()").result == "2"


@needs_cupy
def test_work_that_cupy_queued_before_it_joined_the_stream_is_waited_for(fresh_gpu_kernel):
    late = """
        def late():
            meet("started"); meet("imported")
            import cupy
            with torch.cuda.stream(torch.cuda.default_stream()):
                busy(0.6)
            stream = cupy.cuda.get_current_stream().ptr
            cupy.cuda.runtime.memcpyAsync(x.data_ptr(), two.data_ptr(), 8, 3, stream)
    """
    run_all(
        fresh_gpu_kernel,
        VALUES,
        late,
        '%%gputask\nmeet("started")\nimport nogpu_cupy, cupy\nmeet("imported")',
        "%%gputask\nlate()\nseen = x.item()",
    )
    assert fresh_gpu_kernel.run("seen").result == "2"
