"""Which stream a cell works on, and that ordinary cells never wait for each other's queued work."""

import textwrap

import pytest
from harness.machines import marks, stand_in
from harness.tasks import VALUES, failure, finish, hold, needs_cupy, run_all, why

# Its stream is still busy at the end only if nobody else waited for it.
BUSY = """
    %%gputask slow
    busy(3)
    meet("queued")
    meet("done")
    still_busy = not torch.cuda.current_stream().query()
"""
MODEL = """
    import gpucells, torch
    model, X = torch.nn.Linear(8, 8).cuda(), torch.zeros(4, 8, device="cuda")
    def step(model):
        loss = model(X).square().sum()
        loss.backward()
        return loss
"""


class TestBesideABusyStream:
    def test_plain_cells_and_later_tasks_do_not_wait(self, gpu_kernel):
        result = run_all(
            gpu_kernel,
            VALUES,
            BUSY,
            "meet('queued')\nfirst = two.clone().item()",
            "%%gputask\nsecond = three.clone().item()",
            "seen = first, second\nmeet('done')",
            "seen, still_busy",
        )

        assert result == "((2, 3), True)"

    @needs_cupy
    def test_nor_does_cupy_in_a_plain_cell(self, gpu_kernel):
        result = run_all(
            gpu_kernel,
            "import nogpu_cupy, cupy, torch\nx = cupy.asarray([1])",
            BUSY,
            "meet('queued')\nseen = x.get().tolist()\nmeet('done')",
            "seen, still_busy",
        )

        assert result == "([1], True)"

    @pytest.mark.parametrize("machine", [pytest.param(each := stand_in("4096,4096"), marks=marks(each))])
    def test_nor_does_a_task_that_began_before_that_gpu_was_in_use(self, kernels, machine):
        with kernels.lend(machine, fresh=True) as kernel:
            result = run_all(
                kernel,
                VALUES,
                "%%gputask early\nmeet('queued')\ny = two.clone()",
                BUSY.replace("slow", "slow --device cuda:1"),
                "%gpuwait early\nmeet('done')",
                "still_busy",
            )

        assert result == "True"

    def test_a_dependent_task_starts_before_the_gpu_is_done(self, gpu_kernel):
        result = run_all(
            gpu_kernel,
            VALUES + "\nsteps = torch.tensor([0])",
            "%%gputask\nbusy(2)\npair = two.clone(), steps.add_(1)",
            "%%gputask\ny = pair[0].clone()\nran_ahead = not torch.cuda.current_stream().query()",
            "ran_ahead",
        )

        assert result == "True"


@needs_cupy
def test_ordinary_training_never_touches_stream_zero(stand_in_kernel):
    run_all(
        stand_in_kernel,
        MODEL + "    import nogpu_cupy, cupy, threading",
        """
        %%gputask
        thread, optimizer, _ = threading.get_native_id(), torch.optim.AdamW(model.parameters()), calls()
        for batch in torch.utils.data.DataLoader(torch.ones(8, 8), 4, pin_memory=True):
            with torch.autocast("cuda"):
                loss = torch.dropout(model(batch.cuda(non_blocking=True)), 0.5, True).sum()
            loss.backward()
            optimizer.step()
            loss.item(), cupy.from_dlpack(X).get()
        """,
    )

    on_streams = "Launch", "Memcpy", "Memset", "EventRecord", "cudaStream"
    thread, calls = stand_in_kernel.look("thread, calls()")
    streams = {
        c["stream"] for c in calls if c["thread"] == thread and any(n in c["call"] for n in on_streams)
    }
    assert len(streams) == 1 and 0 not in streams


def test_the_notebook_is_back_on_stream_zero_after_the_tasks(gpu_kernel):
    run_all(gpu_kernel, VALUES, "%%gputask\ny = x.clone()")

    assert gpu_kernel.run("torch.cuda.current_stream().cuda_stream").result == "0"


def test_a_stream_that_the_notebook_chose_stays(fresh_gpu_kernel):
    kernel = fresh_gpu_kernel
    kernel.run(VALUES + "\nmine = torch.cuda.Stream()\ntorch.cuda.set_stream(mine)")
    hold(kernel, "a")
    kernel.run("assert torch.cuda.current_stream() == mine")
    kernel.gates.open("a")
    kernel.run("%gpuwait")
    kernel.run("assert torch.cuda.current_stream() == mine")


def test_no_two_running_tasks_and_no_other_code_share_a_stream(gpu_kernel):
    result = run_all(
        gpu_kernel,
        VALUES,
        "%%gputask --gpus 0 --map i=range(40) --concurrency 40 --collect handle\n"
        "handle = torch.cuda.current_stream().cuda_stream\nmeet(parties=40)",
        "len(set(handle) - {torch.cuda.Stream().cuda_stream for _ in range(64)})",
    )

    assert result == "40"


def test_beside_a_task_with_the_gpu_to_itself_only_cells_that_may_use_it_wait(gpu_kernel):
    gpu_kernel.run(VALUES)
    hold(gpu_kernel, "measuring", body="peak = torch.cuda.max_memory_allocated()")
    gpu_kernel.run("%%gputask later\nimport numpy\nn = numpy.arange(3).sum()\ny = x.clone()")

    gpu_kernel.until(lambda: "At line 4" in why(gpu_kernel, "later"), "it to wait")
    assert "`torch.cuda.max_memory_allocated`, whose peaks are" in why(gpu_kernel, "later")
    gpu_kernel.run("%gpucancel measuring")
    assert gpu_kernel.outcome("later") == "done"


def test_readers_of_one_model_do_not_share_its_casts(stand_in_kernel):
    evaluate = """
        %%gputask
        {0} = torch.cuda.current_stream().cuda_stream
        with torch.no_grad(), torch.autocast("cuda"):
            {1}
    """
    run_all(
        stand_in_kernel,
        MODEL + "    _ = calls()",
        evaluate.format("a", "model(X), meet('cast'), meet('used')"),
        evaluate.format("b", "meet('cast'), model(X), meet('used')"),
    )

    launches = stand_in_kernel.look("[c['stream'] for c in calls() if c['kind'] == 'kernel']")
    assert [launches.count(stream) for stream in stand_in_kernel.look("a, b")] == [len(launches) / 2] * 2


def test_a_wait_for_pinned_memory_says_so(gpu_kernel):
    run_all(
        gpu_kernel,
        VALUES,
        "%%gputask\nmeet()\nbusy(1.5)\nh = two.to('cpu', non_blocking=True)",
        "%%gputask reader\nmeet()\nseen = h.item()",
    )

    assert "may still use the pinned or managed memory of `h`" in why(gpu_kernel, "reader")


class TestALeftoverLoss:
    @pytest.mark.parametrize("leftover", ["loss = step(model)", "history = {'losses': [step(model)]}"])
    @pytest.mark.parametrize("first_line", ["", "%%gputask\n"], ids=["of-a-plain-cell", "of-a-task"])
    @pytest.mark.parametrize("next_line", ["", "%%gputask\n"], ids=["in-a-plain-cell", "in-a-task"])
    def test_does_not_tie_training_to_an_old_stream(self, stand_in_kernel, leftover, first_line, next_line):
        run_all(stand_in_kernel, MODEL, first_line + leftover)
        hold(stand_in_kernel, "other")  # which takes the stream of the task before
        stand_in_kernel.run("_ = calls()")
        source = "for _ in range(2):\n    loss = step(model)\nown = torch.cuda.current_stream().cuda_stream"
        cell = stand_in_kernel.run(next_line + source)
        stand_in_kernel.run("own")

        streams = stand_in_kernel.look("{c['stream'] for c in calls() if c['kind'] == 'kernel'}")
        assert streams == {stand_in_kernel.look("own")}
        assert not cell.stderr

    def test_a_graph_that_is_still_needed_is_kept_and_named(self, gpu_kernel):
        run_all(gpu_kernel, MODEL, "loss = step(model)\nlater = model(X).square().sum()")
        finish(gpu_kernel, "a", body="loss = step(model)")

        gpu_kernel.run("torch.autograd.grad(later, list(model.parameters()));")
        assert "`later` keeps an autograd graph that may still be used" in why(gpu_kernel, "a")

    def test_a_hook_on_the_old_node_goes_on_firing(self, gpu_kernel):
        hook = (
            "torch.autograd.graph.get_gradient_edge(model.bias).node.register_hook(lambda *_: print('fired'))"
        )
        run_all(gpu_kernel, MODEL, f"loss = step(model)\n{hook}")
        cell = gpu_kernel.run("%%gputask --wait\nloss = step(model)")

        assert cell.stdout == "fired\n"

    def test_the_parameters_are_otherwise_untouched(self, gpu_kernel):
        facts = (
            "[(p.data_ptr(), p._version, p.dtype, p.shape, p.grad.data_ptr()) for p in model.parameters()]"
        )
        result = run_all(
            gpu_kernel,
            MODEL,
            f"loss = step(model)\nbefore = {facts}",
            "%%gputask\nloss = step(model)",
            f"before == {facts}",
        )

        assert result == "True"


def test_statistics_that_a_module_asks_for_leave_out_other_tasks(gpu_kernel):
    (gpu_kernel.folder / "measuring.py").write_text(
        "import probe, torch\n"
        "def peak(mib):\n"
        "    torch.cuda.reset_peak_memory_stats()\n"
        "    before = torch.cuda.memory_allocated()\n"
        "    probe.meet('reset')\n"
        "    block = torch.empty(mib << 20, dtype=torch.uint8, device='cuda')\n"
        "    torch.empty(4 << 20, dtype=torch.uint8, device='cuda')\n"
        "    probe.meet('allocated')\n"
        "    found = torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before\n"
        "    probe.meet('read')\n"
        "    return [size >> 20 for size in found]\n"
    )
    result = run_all(
        gpu_kernel,
        "import importlib; importlib.invalidate_caches()\nimport measuring",
        "%%gputask\na = measuring.peak(20)",
        "%%gputask\nb = measuring.peak(500)",
        "a, b",
    )

    assert result == "([20, 24], [500, 504])"


def test_a_side_stream_is_still_followed_after_a_reload(gpu_kernel):
    run_all(gpu_kernel, VALUES, "%%gputask\nside = torch.cuda.Stream()")
    gpu_kernel.run("%reload_ext gpucells")
    writing = "%%gputask\nwith torch.cuda.stream(side):\n    busy(0.3), x.copy_(three)"

    assert run_all(gpu_kernel, writing, "x.item()") == "3"
    finish(gpu_kernel, "other", body="dealt = [torch.cuda.Stream().cuda_stream for _ in range(32)]")
    assert gpu_kernel.look("side.cuda_stream not in dealt")


@pytest.mark.slow
def test_compiled_code_keeps_its_events_while_another_task_calls_it(fresh_gpu_kernel):
    """Both tasks have filled Dynamo's table before either graph looks in it."""
    result = run_all(
        fresh_gpu_kernel,
        VALUES,
        """
        import sys, types
        sys.modules["unseen"] = unseen = types.ModuleType("unseen")
        exec("def pausing(graph, _): return lambda *inputs: (pause(), graph(*inputs))[1]", vars(unseen))
        unseen.pause = bool
        @torch.compile(backend=unseen.pausing, fullgraph=True)
        def copy(x, event):
            event.record()
            return x.clone()
        def is_recorded():
            copy(x, event := torch.Event("cuda"))
            return event.event_id != 0
        is_recorded()
        unseen.pause = meet
        """,
        "%%gputask\na = is_recorded()",
        "%%gputask\nb = is_recorded()",
        "a, b",
    )

    assert result == "(True, True)"


class TestStreamsThatAreFreed:
    """torch 2.11 leaves the weak references to a freed stream or event dangling."""

    def test_side_streams_are_used_again_after_their_memory_is(self, gpu_kernel):
        gpu_kernel.run(VALUES + "\nimport weakref\nhandles, references = [], set()")
        body = """
            streams = [torch.cuda.Stream() for _ in range(32)]
            handles.append({each.cuda_stream for each in streams})
            references.update(map(weakref.getweakrefcount, streams))
            del streams
        """
        for name in "abc":
            finish(gpu_kernel, name, body=textwrap.dedent(body))
            gpu_kernel.run("filler = [bytes(size) for size in range(256) for _ in range(200)]")

        assert gpu_kernel.look("references") == {0}
        assert gpu_kernel.look("handles[0] == handles[1] == handles[2]")

    def test_a_failure_keeps_no_weak_reference_to_one(self, gpu_kernel):
        gpu_kernel.run(VALUES + "\nimport weakref\nclass Mine(torch.cuda.Stream): held = x")
        gpu_kernel.run("event, stream, mine = torch.cuda.Event(), torch.cuda.Stream(), Mine()")
        failure(gpu_kernel, "job", body="event, stream, mine = event, stream, mine\n1 / 0")

        assert gpu_kernel.look("[*map(weakref.getweakrefcount, (event, stream, mine))]") == [0, 0, 0]
        gpu_kernel.submit("%gpuwait")
