"""Idle variables leave the GPU for a task's `--mem` and come back, on the stand-in and on a real GPU."""

import importlib.metadata

import pytest
from harness.tasks import MIB, failure, finish, hold, needs_cupy, now, peak, start, why
from packaging.version import Version

pytestmark = pytest.mark.skipif(
    Version(importlib.metadata.version("torch")) < Version("2.14"), reason="needs torch 2.14"
)
TOOLS = """
    import gc, gpucells, threading, torch
    def filled(value, mib=64):
        return torch.full((mib << 18,), float(value)).cuda()
    def values(tensor):
        return tensor.detach().cpu()[::4099].unique().tolist()
    def is_away(tensor):
        with torch._C.DisableTorchFunction():
            return not tensor.untyped_storage().nbytes()
    def free():
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0] >> 20
    def fill_up(leaving):
        return torch.empty((free() - leaving) << 20, dtype=torch.uint8, device="cuda")
"""


@pytest.fixture
def kernel(gpu_kernel):
    gpu_kernel.run(TOOLS)
    gpu_kernel.run("%config GPUCells.spill = True")
    gpu_kernel.run("filled(0, 1);")
    return gpu_kernel


def short_by(kernel, mib):
    """An option that asks for this much more than is free."""
    return f"--mem {kernel.look('free()') + mib}MiB"


def squeeze(kernel, mib, name="big"):
    finish(kernel, name, short_by(kernel, mib))


def away(kernel, *expressions):
    return [each for each in expressions if kernel.look(f"is_away({each})")]


def moves(kernel, name="big"):
    found = f"[(t.name, t.nbytes // {MIB}, t.target) for t in gpucells.task({name!r}).transfers]"
    return kernel.look(found)


def test_the_least_recently_used_make_room_and_come_back(kernel):
    for value, name in enumerate("abcd"):
        kernel.run(f"{name} = filled({value})")
    kernel.run("a")  # which IPython keeps too
    kernel.run("values(c), values(d)")
    need = kernel.look("free()") + 90
    finish(kernel, "big", f"--mem {need}MiB", f"torch.empty({need} << 20, dtype=torch.uint8, device='cuda');")
    assert away(kernel, *"abcd") == ["a", "b"]
    assert "`b` (64 MiB), `a` (64 MiB) moved to the host" in why(kernel, "big")
    assert len(now(kernel)["runs"][-1]["task"]["transfers"]) == 2

    assert kernel.run("torch.tensor(b[:1].tolist()).item(), type(b) is torch.Tensor").result == "(1.0, True)"
    assert away(kernel, *"abcd") == ["a"]
    assert moves(kernel) == [("b", 64, "cpu"), ("a", 64, "cpu"), ("b", 64, "cuda:0")]
    assert len(now(kernel)["runs"][-1]["task"]["transfers"]) == 3

    finish(kernel, "reader", "--mem-limit 1MiB", "assert values(torch.as_tensor(a)) == [0]")
    assert moves(kernel, "reader") == [("a", 64, "cuda:0")]
    assert "copied 64 MiB of `a` from the CPU to cuda:0" in why(kernel, "reader")
    assert peak(kernel, "reader") < 1


def test_only_what_is_needed_moves_and_only_if_asked(kernel):
    kernel.run("small = filled(1, 16)")
    kernel.run("large = filled(2, 128)")
    kernel.run("own = filled(3, 128)")
    squeeze(kernel, -50)
    assert moves(kernel) == []
    kernel.run("%config GPUCells.spill = False")
    squeeze(kernel, 60)
    assert moves(kernel) == []
    kernel.run("%config GPUCells.spill = True")
    kernel.run("values(small); values(large);")
    finish(kernel, "big", short_by(kernel, 60), "assert values(own) == [3]")
    assert moves(kernel) == [("large", 128, "cpu")]


def test_identity_aliases_views_gradients_and_versions_are_kept(kernel):
    kernel.run("""
        x = filled(1); x.copy_(filled(2)); x.note = "mine"
        view, twin, box = x[8:].view(-1, 2).t(), x.detach(), {"x": (x,)}
        many = [(x, n) for n in range(2000)]
        model = torch.nn.Module(); model.w = torch.nn.Parameter(filled(3)); model.w.grad = filled(4)
        optimizer = torch.optim.SGD(model.parameters())
        optimizer.state[model.w]["momentum_buffer"] = filled(5)
        loss = model.w[:1].cpu().sum()
        state = lambda: [(id(t), type(t), t._version, t.stride()) for t in (x, view, model.w, model.w.grad)]
        before = state()
    """)
    squeeze(kernel, 230)
    assert sum(size for _, size, _ in moves(kernel)) == 256, why(kernel, "big")
    kernel.run("""
        assert state() == before and box["x"][0] is x and x.note == "mine" and view._base is x
        assert [values(t) for t in (x, model.w, model.w.grad)] == [[2], [3], [4]]
        assert values(optimizer.state[model.w]["momentum_buffer"]) == [5]
        twin.copy_(filled(6))
        assert values(x) == [6] and view.data_ptr() == x.data_ptr() + 32 and view._version == before[0][2] + 1
    """)
    squeeze(kernel, 230)
    kernel.look("loss.backward()")  # which is no cell
    assert away(kernel, "model.w", "x") == ["x"]
    assert kernel.look("type(loss) is torch.Tensor and type(model.w) is torch.nn.Parameter")
    kernel.run("assert values(torch.as_tensor(many[1500][0])) == [6]")


def test_uses_that_no_cell_claims(kernel):
    kernel.run("a, b, c, d = map(filled, range(4))")
    hold(kernel, "big", short_by(kernel, 230))
    assert "a.shape" in kernel.complete("a.sha")
    assert kernel.look("tuple(a.shape), a.device.type, len(a), a.nbytes") == (
        (1 << 24,),
        "cuda",
        1 << 24,
        1 << 26,
    )
    with pytest.raises(AssertionError, match=r"gpucells moved `a` to the host.* Nothing is lost"):
        kernel.look("torch.tensor(a)")
    assert away(kernel, *"abcd") == [*"abcd"]
    assert kernel.look("values(gpucells.peek('b')), values(a), type(a) is torch.Tensor") == ([1], [0], True)
    kernel.gates.open("big")
    kernel.run("%gpuwait")
    kernel.run("del c")
    kernel.run("%config GPUCells.spill = False")
    assert away(kernel, "d") == []
    assert "c" not in [name for name, _, target in moves(kernel) if target != "cpu"]

    kernel.run("%config GPUCells.spill = True")
    squeeze(kernel, 170)
    assert away(kernel, *"abd") == [*"abd"]
    kernel.run("%unload_ext gpucells")
    try:
        assert away(kernel, *"abd") == []
        assert kernel.look("values(d), type(d) is torch.Tensor") == ([3], True)
    finally:
        kernel.run("%load_ext gpucells")


HOLDERS = {
    "pointer": "kept = {'at': pointer.data_ptr() + 8}",
    "capsule": "exported = capsule.__dlpack__()",
    "storage": "raw = storage.untyped_storage()",
    "saved": "product = saved[:1] * torch.zeros(1, device='cuda', requires_grad=True)",
    "cached": "torch.nn.functional.kept_by_a_test = cached",
    "threaded": "threading.Thread(target=lambda held: done.wait(), args=[threaded]).start()",
    "special": "special = special.as_subclass(type('Special', (torch.Tensor,), {}))",
}


def test_what_has_another_holder_stays(kernel):
    kernel.run("done = threading.Event()")
    kernel.run("\n".join(f"{name} = filled(1, 16)\n{line}" for name, line in HOLDERS.items()))
    kernel.run("idle = filled(1, 16)")
    try:
        squeeze(kernel, 120)
        assert away(kernel, "idle", *HOLDERS) == ["idle"]
        assert "stayed on cuda:0: something else holds it" in why(kernel, "big")
    finally:
        kernel.run("done.set(); del torch.nn.functional.kept_by_a_test")


@needs_cupy
def test_memory_that_cupy_shares_stays(kernel, gpu_machine):
    kernel.run("import nogpu_cupy" if gpu_machine.name == "stand-in" else "pass")
    kernel.run("""
        import cupy
        lent, exported, bare, idle = (filled(1, 16) for _ in range(4))
        arrays = cupy.asarray(lent), cupy.from_dlpack(exported)
        memory = cupy.cuda.UnownedMemory(bare.data_ptr(), bare.nbytes, None, 0)
        borrowed = torch.from_dlpack(cupy.empty(16 << 20, "u1"))
    """)
    squeeze(kernel, 80)
    assert away(kernel, "lent", "exported", "bare", "borrowed", "idle") == ["idle"]


def test_nothing_moves_while_a_cuda_graph_lives(kernel):
    kernel.run("""
        source, target, graph = filled(1), filled(2), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            target.copy_(source)
    """)
    squeeze(kernel, 30)
    assert moves(kernel) == []
    assert "a CUDA graph may have its address" in why(kernel, "big")
    kernel.run("graph.replay(); assert values(target) == [1]; del graph")
    squeeze(kernel, 30)
    assert len(moves(kernel)) == 1


def test_a_queued_task_starts_beside_a_running_one_whose_inputs_stay(kernel):
    kernel.run("used = filled(1)")
    kernel.run("idle, later = filled(2), filled(3)")
    hold(kernel, "first", body="assert values(used) == [1]")
    start(kernel, f"huge {short_by(kernel, 160)}")
    kernel.until(lambda: "`used` stayed on cuda:0: a running cell" in why(kernel, "huge"), "the reason")
    assert kernel.state("huge") == "queued" and moves(kernel, "huge") == []
    kernel.run("%gpucancel huge")

    start(kernel, "then --after first", "assert values(later) == [3]")
    hold(kernel, "big", short_by(kernel, 100))
    assert away(kernel, "used", "idle", "later") == ["idle", "later"]
    kernel.gates.open("big")
    assert kernel.outcome("big") == "done"
    kernel.gates.open("first")
    assert kernel.outcome("then") == "done"


def test_coming_back_waits_for_room(kernel):
    kernel.run("a, b = filled(1), filled(2)")
    hold(kernel, "big", short_by(kernel, 100))
    for name in ("reader", "quitter"):
        start(kernel, name, "assert values(a) == [1]")
        kernel.until(lambda n=name: "room on cuda:0 to bring back `a`" in why(kernel, n), "its wait")
    kernel.run("%gpucancel quitter")
    assert kernel.outcome("quitter") == "cancelled"
    cell = kernel.send("values(b)")
    kernel.until(lambda: "to bring back `b` (64 MiB), which task 'big' has" in cell.text, "the notice")
    kernel.gates.open("big")
    assert kernel.wait(cell).result == "[2.0]"
    assert kernel.outcome("reader") == "done"


def test_coming_back_moves_others_or_fails_and_loses_nothing(kernel):
    kernel.run("a = filled(1, 128)")
    kernel.run("b = filled(2, 128)")
    squeeze(kernel, 100)
    kernel.run("ballast = fill_up(leaving=60).untyped_storage()")
    kernel.run("assert values(a) == [1]")
    assert away(kernel, "a", "b") == ["b"]

    error = kernel.fail("values(a), values(b)").error
    assert error.startswith("CannotPlace") and "`b` was moved to the host" in error
    assert "Nothing is lost" in failure(kernel, "both", body="values(a), values(b)")
    assert "no room on the GPU for `b`" in kernel.run("%config GPUCells.spill = False").stderr
    kernel.run("del ballast")
    assert kernel.run("values(a), values(b)").result == "([1.0], [2.0])"


def test_cells_stay_in_order_across_a_move(kernel):
    kernel.run("x = filled(1); alias = x.detach()")
    squeeze(kernel, 30)
    hold(kernel, "first")
    start(kernel, "writer --after first", "x.copy_(filled(2));")
    assert away(kernel, "x") == ["x"] and kernel.look("values(x)") == [1]
    start(kernel, "reader", "assert values(alias) == [2]")
    kernel.until(lambda: kernel.look("gpucells.task('reader').waiting_for"), "its wait")
    kernel.gates.open("first")
    assert kernel.outcome("reader") == "done"


@pytest.mark.slow
def test_the_cache_maps_and_workers_get_the_values(kernel):
    kernel.run("box = {'used': filled(1, 16), 'other': filled(2, 16)}")
    for options in ("--cache", "--cache", "--map 'n=[1, 2]'", "--copy box", "--backend process"):
        squeeze(kernel, 24)
        assert len(away(kernel, "box['used']", "box['other']")) == 2, why(kernel, "big")
        finish(kernel, "it", options, "assert values(box['used']) == [1]")
        if options == "--cache":
            was_cached = kernel.look("gpucells.task('it').cached")
    assert was_cached


def test_a_trained_model_moves_although_its_loss_and_a_waiting_cell_hold_it(kernel):
    kernel.run("""
        model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False, device="cuda") for _ in "ab"))
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        def train():
            optimizer.zero_grad()
            (loss := sum(each.sum() for each in model.parameters())).backward()
            optimizer.step()
            return loss
        loss = train()
        weights = model.state_dict()
    """)
    hold(kernel, "first")
    start(kernel, f"big --after first {short_by(kernel, 120)}", "result = 1")
    cell = kernel.send("result, train().requires_grad")
    kernel.until(lambda: "Waiting for" in cell.text, "the notice")
    kernel.gates.open("first")
    assert kernel.wait(cell).result == "(1, True)"
    sizes = [(size, target) for _, size, target in moves(kernel)]
    for place in ("cpu", "cuda:0"):
        assert sum(size for size, target in sizes if target == place) == 128, why(kernel, "big")


def test_a_thread_that_keeps_using_a_tensor_loses_no_write(kernel):
    kernel.run("""
        x, stop, wrong = filled(0, 16), threading.Event(), []
        def count():
            for step in range(1, 10**6):
                wrong.extend({globals()["x"][0].item()} - {step - 1})
                globals()["x"][:1].copy_(torch.tensor([float(step)]))
                if stop.wait(0.005):
                    return wrong.append("ended")
        (thread := threading.Thread(target=count)).start()
    """)
    for _ in range(20):
        squeeze(kernel, 8)
        if moves(kernel):
            break
    kernel.until(lambda: len(moves(kernel)) > 1, "the thread to bring it back")
    assert kernel.look("stop.set(), thread.join(), wrong")[2] == ["ended"]
