"""Compiled models and CUDA graphs in tasks, against plain cells."""

import math

import pytest
from harness.machines import CPU, IN_GPU_CHECK, REAL_GPU

from hardware.twins import task

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

SETUP = """
    from torch._dynamo.utils import counters
    torch.manual_seed(0)
    X = torch.randn(64, 32)
    X, y = X.to(device), X[:, :8].clone().to(device)

    def mlp(width, dropout):
        layers = nn.Linear(32, width), nn.GELU(), nn.Dropout(dropout), nn.Linear(width, 8)
        return nn.Sequential(*layers).to(device)

    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        losses = []
        for step in range(6):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(X), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses
"""


@pytest.fixture
def compiling(twins):
    """Inductor needs a device that computes, and on the CPU it is too slow for every run of the suite."""
    inductor = twins.machine == REAL_GPU or (twins.machine == CPU and IN_GPU_CHECK)
    twins.run(
        f"backend = {'inductor' if inductor else 'aot_eager'!r}\ntorch._dynamo.reset()\ncounters.clear()"
    )
    yield
    assert twins.ours.look("counters['stats']['unique_graphs']"), "nothing was compiled"


def assert_close(twins, expression):
    """Inductor picks its kernels by timing them, so two processes may round differently."""
    if twins.computes:
        ours, plain = (list(map(float, each)) for each in twins.look(f"list(map(repr, {expression}))"))
        assert math.isfinite(sum(plain)) and len(set(plain)) > 1
        assert ours == pytest.approx(plain, rel=1e-4, abs=1e-5)


@pytest.mark.usefixtures("compiling")
class TestCompile:
    def test_two_compiled_models_train_with_dropout(self, twins):
        body = "torch.manual_seed({0})\nlosses_{0} = train(torch.compile(mlp(64, 0.3), backend=backend))"
        twins.run(task(body.format(1)), task(body.format(2)))

        assert_close(twins, "losses_1 + losses_2")

    def test_a_map_of_compiled_models(self, twins):
        twins.run("""
            def fit(width):
                torch.manual_seed(width)
                model = torch.compile(mlp(width, 0.3), backend=backend, dynamic=False)
                losses = train(model)
                for _ in range(500):  # so that it is still being called while the next one compiles
                    model(X)
                return losses
            widths = [48, 80, 96, 112]
        """)
        twins.run_apart(
            ours=task("losses = fit(width)", "--map width=widths --collect losses"),
            plain="losses = [fit(width) for width in widths]",
        )

        assert twins.ours.look("len(losses)") == 4
        assert_close(twins, "sum(losses, [])")

    def test_reduce_overhead_captures_in_later_tasks(self, twins):
        """Its first call warms up, its second captures, and the others replay."""
        make = """
            torch.manual_seed(3)
            options = {"mode": "reduce-overhead"} if backend == "inductor" else {"backend": backend}
            fast = torch.compile(mlp(64, 0).eval().requires_grad_(False), **options)
        """
        call = "with torch.no_grad():\n    out_{0} = fast(X * {0}).clone()"
        bystander = "for _ in range(200):\n    (X @ X.T).sum().item()"
        calls = [cell for n in (1, 2, 3, 4) for cell in (task(bystander), task(call.format(n)))]
        twins.run(task(make), *calls)

        assert_close(twins, "torch.cat([out_1, out_2, out_3, out_4])[:, 0].tolist()")
        if twins.machine == REAL_GPU:
            for noted in twins.look("dict(counters['inductor'])"):
                assert "cudagraph_recorded_non_static_inputs" in noted, "no graph was captured"


def test_a_captured_training_step_is_replayed_in_later_tasks(twins):
    """On the CPU, which has no graphs, the step is called instead."""
    prepare = """
        torch.manual_seed(4)
        model, batch, seen = mlp(64, 0.3), torch.zeros(64, 32).to(device), torch.zeros(64, 32).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        def step():
            optimizer.zero_grad()
            seen.copy_(batch)
            nn.functional.mse_loss(model(batch), y).backward()
            optimizer.step()
    """
    capture = """
        torch.manual_seed(5)
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                step()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
    """
    replay = """
        torch.manual_seed({0})
        batch.copy_(X.cpu() * {0})
        for _ in range(3):
            {1}
        seen_{0}, weights_{0} = digest([seen]), digest(model.parameters())
        state_{0} = generator_state()
    """
    on_cpu = twins.machine == CPU
    bystander = task("for _ in range(200):\n    (X @ X.T).sum().item()")
    replays = [task(replay.format(n, "step()" if on_cpu else "graph.replay()")) for n in (1, 2)]
    twins.run(prepare, bystander, *([] if on_cpu else [task(capture)]), bystander, *replays)

    assert twins.ours.look("seen_1, seen_2") == twins.plain.look("digest([X]), digest([X.cpu() * 2])")
    ours, plain = twins.look("state_1, state_2")
    assert ours == plain, "the replays drew other random numbers"
    if twins.computes:
        ours, plain = twins.look("weights_1, weights_2")
        assert plain[0] != plain[1]
        assert ours == plain


@pytest.mark.parametrize("how", ["graph", "callables", "reduce-overhead"])
def test_a_sweep_of_graphed_models_with_dropout(twins, how):
    """Only a real GPU shows that they share no workspace, pool or seed. test_cuda_graphs.py has the rest."""
    if twins.machine != REAL_GPU:
        pytest.skip("needs graphs that compute")
    twins.run("""
        def graphed(seed, how):
            torch.manual_seed(seed)
            model = mlp(64, 0.3)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            if how == "callables":
                model = torch.cuda.make_graphed_callables(model, (X.clone(),))
            elif how == "reduce-overhead":
                model = torch.compile(model, mode="reduce-overhead")
            def step():
                optimizer.zero_grad()
                nn.functional.mse_loss(model(X), y).backward()
                optimizer.step()
            run = step
            if how == "graph":
                side = torch.cuda.Stream()
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    step()
                torch.cuda.current_stream().wait_stream(side)
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph):
                    step()
                run = graph.replay
            for _ in range(300):
                run()
            return [each.square().sum().item() for each in model.parameters()]
    """)
    twins.run(*(task(f"norms_{seed} = graphed({seed}, {how!r})") for seed in range(4)))

    assert_close(twins, "norms_0 + norms_1 + norms_2 + norms_3")
