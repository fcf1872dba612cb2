"""The quick ways of torch's frequent draws give what the operators do, and nothing can tell."""

import pytest
from harness.machines import REAL_GPU

DRAWS = """
import pickle, torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

class Marked(torch.Tensor):
    pass

class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append((str(operator), sorted(kwargs or ())))
        return operator(*args, **kwargs or {})

class Functions(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function.__name__)
        return function(*args, **kwargs or {})

def draws():
    x = torch.linspace(1, 2, 48).view(2, 2, 3, 4)
    for each in (x, x.mT, x[..., ::2], x[:1].expand(3, 2, 3, 4), x[:0], x[0, 0, 0, 0], x.double(),
                 x.bfloat16(), x.to(memory_format=torch.channels_last), x.as_subclass(Marked),
                 nn.Parameter(x)):
        yield from (F.dropout(each, p) for p in (0.0, 0.3, 1.0))
        yield F.dropout(each, 0.3, training=False) is each
        yield from (torch.rand_like(each), torch.randn_like(each, dtype=torch.float64))
        yield from (each.detach().clone().normal_(1), each.detach().clone().uniform_(0, 2))
    yield F.dropout(x.clone(), 0.3, inplace=True)
    for dtype in (torch.float16, torch.complex64, torch.int64):
        try:
            yield repr(F.dropout(x.to(dtype), 0.3).tolist())
        except RuntimeError as error:  # which of them it takes depends on the release
            yield str(error)
    yield from F.dropout(torch.nested.nested_tensor([x[0, 0], x[1, 1, :2]]), 0.3).unbind()
    yield from (torch.rand(()), torch.randn(20, requires_grad=True), torch.randint(9, (3,)))
    yield from (torch.randint(2, 9, (3,), dtype=torch.uint8), torch.multinomial(x[0, 0], 2, True))
    yield from (torch.ops.aten.randint.default(9, [3], dtype=None, device="cpu"), torch.ops.aten.rand([2]))
    yield from (torch.rand(2, generator=torch.Generator().manual_seed(1)), torch.rand(2, device="meta").shape)
    with torch.autocast("cpu"), torch.inference_mode():
        yield F.dropout(x, 0.3)

def transformed():
    x, layer = torch.linspace(1, 2, 24).view(4, 6).requires_grad_(), nn.Dropout(0.3)
    for call in (layer, *(lambda x, r=r: checkpoint(layer, x, use_reentrant=r) for r in (True, False))):
        call(x).square().sum().backward()
        yield x.grad.clone()
    x = x.detach()
    yield from (torch.vmap(layer, randomness=kind)(x) for kind in ("same", "different"))
    yield torch.vmap(lambda _: F.dropout(x, 0.3) + torch.rand(6), randomness="different")(x)
    yield torch.func.grad(lambda x: layer(x).sum())(x)
    for mode in (Operators(), Functions()):
        mode.seen = []
        with mode:
            drawn = layer(x) + torch.randn_like(x) + torch.randint(9, (6,))
        yield from (drawn, mode.seen)
    if hasattr(torch.jit, "script"):  # gone by torch 2.16
        for made in (torch.jit.script(layer), torch.jit.trace(layer, x, check_trace=False)):
            yield from (made(x), "torch.dropout(" in made.code)
    yield torch.fx.symbolic_trace(nn.Sequential(layer))(x)
    yield pickle.loads(pickle.dumps(layer))(x)

graphs, LAYER = [], nn.Dropout(0.3)

def backend(graph, inputs):
    graphs.append(graph)
    return graph

@torch.compile(backend="eager", fullgraph=True)
def whole(x):
    return F.threshold(F.dropout1d(LAYER(x)), 0, 0) + torch.rand(6)

@torch.compile(backend=backend)
def given_up(x):
    for _ in range(2):
        torch._dynamo.graph_break()
        x = F.dropout(x, 0.3)
    return x

def compiled():
    x = torch.linspace(1, 2, 24).view(4, 6)
    yield from (whole(x), given_up(x), len(graphs))
    yield torch.export.export(LAYER, (x,)).module()(x)

def outcome(make):
    torch.manual_seed(5)
    shown = lambda t: (type(t), t.dtype, t.stride(), t.requires_grad, t.tolist())
    return [shown(each) if torch.is_tensor(each) else each for each in make()], torch.get_rng_state().tolist()
"""


def run(kernel, *sources):
    for cell in [kernel.send(source) for source in (*sources, "%gpuwait")]:
        assert not kernel.wait(cell).error, cell.traceback


@pytest.mark.slow
def test_a_task_draws_what_a_plain_cell_does(fresh_kernel):
    kernel = fresh_kernel
    (kernel.folder / "drawing.py").write_text(DRAWS)
    run(kernel, "import drawing as d, torch\n%config GPUCells.assume_safe = ['drawing']")
    for make in ("draws", "transformed", "compiled"):
        run(kernel, f"plain = d.outcome(d.{make})")
        check = "assert d.F._VF is not torch._VF"  # so not in the foreground
        run(kernel, f"%%gputask job --seed 0\n{check}\ntask = d.outcome(d.{make})")
        assert kernel.state("job") == "done"
        differing = "[(a, b) for a, b in zip(plain[0], task[0], strict=True) if a != b]"
        assert kernel.look(f"repr({differing}), plain[1] == task[1]") == ("[]", True)
    kernel.run("assert d.F._VF is torch._VF")


LOOP = """
import torch
def loop(seed):
    torch.manual_seed(seed)
    x = torch.ones(64)
    return [(torch.nn.functional.dropout(x, 0.5) + torch.randint(9, (64,))).tolist() for _ in range(100)]
"""


def test_two_tasks_and_a_plain_cell_draw_side_by_side(kernel):
    run(kernel, LOOP, "expected = [loop(seed) for seed in range(3)]")
    tasks = (f"%%gputask\nmeet(parties=3)\ngot_{seed} = loop({seed})" for seed in range(2))
    run(kernel, *tasks, "meet(parties=3)\ngot_2 = loop(2)")
    assert kernel.look("[got_0, got_1, got_2] == expected")


def test_a_tasks_frequent_draws_on_the_cpu_take_no_lock(kernel):
    run(kernel, "import torch\nx = torch.ones(8)")
    draws = "torch.nn.functional.dropout(x, 0.5), torch.randint(9, (2,)), torch.randn(2)"
    kernel.run(f"%%gputask job --seed 0\n{draws}\ngate()\n{draws}\ngate('drawn')")
    kernel.until_reached()
    lock = "__import__('sys').modules['gpucells.rng.libraries.torch']._swap_lock"
    kernel.look(f"{lock}.acquire()")
    try:
        kernel.gates.open()
        kernel.until_reached("drawn")
    finally:
        kernel.look(f"{lock}.release()")
        kernel.gates.open("drawn")


ON_GPU = """
import torch
def loop(seed):
    torch.manual_seed(seed)
    x = torch.ones(4096, device="cuda")
    for _ in range(20 + seed):
        y = torch.nn.functional.dropout(x, 0.5) + torch.randn_like(x) + torch.randint(9, (1,), device="cuda")
    return torch.cuda.get_rng_state().tolist(), y
"""


def test_each_task_moves_its_own_generator_on_a_gpu(gpu_kernel):
    """The stand-in computes nothing, but torch counts the numbers that it hands out."""
    run(gpu_kernel, ON_GPU, "expected = [loop(seed) for seed in range(2)]")
    run(gpu_kernel, *(f"%%gputask\nmeet()\ngot_{seed} = loop({seed})" for seed in range(2)))
    assert gpu_kernel.look("[got_0[0], got_1[0]] == [state for state, _ in expected] and any(got_0[0][8:])")
    if gpu_kernel.machine == REAL_GPU:
        assert gpu_kernel.look("got_0[1].equal(expected[0][1]) and got_1[1].equal(expected[1][1])")


def test_dropout_is_left_to_a_torch_that_takes_other_steps(fresh_kernel):
    other = "lambda x, p, train: x * (torch.rand_like(x) > p) / (1 - p)"
    draw = "torch.nn.functional.dropout(torch.ones(64), 0.5).tolist()"
    run(fresh_kernel, f"import torch\ntorch._VF.dropout = {other}\ntorch.manual_seed(1)\nplain = {draw}")
    run(fresh_kernel, f"%%gputask --seed 1\ntask = {draw}")
    assert fresh_kernel.look("task == plain")
