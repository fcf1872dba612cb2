"""Concurrent tasks give, bit for bit, what plain cells give.

The CPU checks the values too. The stand-in computes nothing, so there most compare only the generators.
"""

import importlib.util
import math

import pytest
from harness.machines import CPU

from hardware.twins import run_all, task

pytestmark = pytest.mark.slow

SETUP = """
    from torch.utils.data import DataLoader, Dataset
    torch.manual_seed(0)
    X = torch.randn(64, 16, 32)
    X, y = X.to(device), X[:, -4:, :8].mean(dim=1).mul(2).to(device)
    old_card = device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0)
    half = torch.float16 if old_card else torch.bfloat16

    def mlp():
        return nn.Sequential(nn.Flatten(), nn.Linear(512, 128), nn.GELU(), nn.Dropout(0.2), nn.Linear(128, 8))

    def convolution():
        features = nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
        head = nn.Conv2d(8, 8, 3, padding=1), nn.Dropout2d(0.2), nn.Flatten(), nn.Linear(1024, 8)
        return nn.Sequential(nn.Unflatten(1, (1, 16)), *features, *head)

    def attention():
        layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.2, batch_first=True)
        return nn.Sequential(layer, nn.Flatten(), nn.Linear(512, 8))

    class Last(nn.Module):
        def forward(self, outputs):
            return outputs[0][:, -1]

    def gru():
        return nn.Sequential(nn.GRU(32, 64, batch_first=True), Last(), nn.Dropout(0.2), nn.Linear(64, 8))

    def stacked_gru():
        return nn.Sequential(nn.GRU(32, 64, 2, batch_first=True, dropout=0.2), Last(), nn.Linear(64, 8))

    def train(model, autocast, together):
        model = model.to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.001)
        losses = []
        for step in range(12):
            if together:
                meet()  # at every step, so that the two tasks' draws are sure to alternate
            optimizer.zero_grad()
            # The CPU's GRU uses each weight many times, which has a test of its own below.
            with torch.autocast(device.type, half, enabled=autocast, cache_enabled=device.type == "cuda"):
                predicted = model(X)
            loss = nn.functional.mse_loss(predicted.float(), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses).tolist(), digest(model.state_dict().values()), generator_state()

    class Noisy(Dataset):
        def __len__(self):
            return 64

        def __getitem__(self, at):
            return at + torch.rand(1024)

    def load():
        pin = device.type == "cuda"
        loader = DataLoader(Noisy(), 8, shuffle=True, num_workers=2, pin_memory=pin, timeout=30)
        arrived = []
        for batch in loader:
            assert not pin or batch.is_pinned()
            meet()
            if pin:
                busy(0.02)  # so that the loader could reuse the buffer before it is read
            arrived.append(batch.to(device, non_blocking=True))
        return [int(row[0]) for batch in arrived for row in batch.cpu()], digest(arrived)
"""


def two_tasks(twins, seed, expression):
    """The results of the tasks, and of the plain cells."""
    twins.run(*(task(f"{seed}({n})\nresult_{n} = {expression}") for n in (1, 2)))
    return twins.look("repr(result_1), repr(result_2)")


def check_training(twins, model, autocast, together):
    training = f"train({model}(), {autocast}, {together})"
    ours, plain = two_tasks(twins, "torch.manual_seed", training)
    states = twins.look("result_1[2], result_2[2]")
    assert states[0] == states[1], "the tasks drew other random numbers"
    if not twins.computes:
        return
    run_all(twins.plain, f"torch.manual_seed(1)\nagain = {training}")
    assert twins.plain.look("repr(again)") == plain[0], "plain cells do not repeat themselves here"
    losses = twins.plain.look("result_1[0]")
    assert math.isfinite(sum(losses)) and losses[-1] < losses[0]
    assert plain[0] != plain[1]
    assert ours == plain


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("model", ["mlp", "convolution", "attention", "gru"])
def test_training_with_dropout(twins, model, autocast):
    check_training(twins, model, autocast, together=True)


def test_dropout_inside_a_recurrent_layer(twins):
    """On a GPU these run in turn, since cuDNN keeps that dropout's state once per device."""
    check_training(twins, "stacked_gru", autocast=False, together=twins.machine == CPU)


def test_a_weight_used_twice_under_autocast(twins):
    """Its gradients are summed in half precision if its cast was cached, and else in float32."""
    first = """
        torch.manual_seed(1)
        layer = nn.Linear(32, 32).to(device)
        with torch.autocast(device.type, half):
            hidden = layer(X)
            meet("cast"); meet("left")
            loss = layer(hidden).float().square().mean()
        loss.backward()
        gradient = digest([layer.weight.grad])
    """
    second = 'meet("cast")\nwith torch.autocast(device.type, half):\n    pass\nmeet("left")'
    twins.run(task(first), task(second))
    ours, plain = twins.look("gradient")

    assert ours == plain or not twins.computes


def test_loader_workers_with_pinned_memory(twins):
    ours, plain = two_tasks(twins, "torch.manual_seed", "load()")

    assert sorted(twins.plain.look("result_1[0]")) == list(range(64))
    assert plain[0] != plain[1]
    assert ours == plain


@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")
def test_cupys_generator(twins):
    """numpy has the same calls, and takes its place on the CPU."""
    draws = ["xp.random.random(4096)"]
    if twins.computes:
        draws += [
            "xp.random.standard_normal(4096)",
            "xp.random.randint(0, 99, 64)",
            "xp.random.permutation(64)",
        ]
    twins.run(
        "import numpy as xp" if twins.machine == CPU else "import nogpu_cupy, cupy as xp",
        f"""
        def draw():
            drawn = []
            for _ in range(4):
                meet()
                drawn += [{", ".join(draws)}]
            return [digest([torch.tensor(each.tolist())]) for each in drawn]
        """,
    )
    ours, plain = two_tasks(twins, "xp.random.seed", "draw()")

    assert twins.plain.look("len({*result_1, *result_2})") == 8 * len(draws)
    assert ours == plain
