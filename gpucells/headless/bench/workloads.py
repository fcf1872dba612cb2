"""What is timed. Never imported: this source is a cell, so that gpucells sees it as a user's code."""

import copy
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

timings: list[tuple[str, str, float, list[float]]] = []
streams = [torch.cuda.Stream() for _ in range(8)]
pool = ThreadPoolExecutor(len(streams))  # kept warm, as the tasks' threads are

torch.manual_seed(0)
sequences, targets = torch.randn(64, 128, 32).cuda(), torch.randn(64, 10).cuda()
batches = [torch.randn(256, 1024).cuda() for _ in range(4)]
weights = (torch.randn(1024, 1024) / 32).cuda()
matrix = (torch.randn(4096, 4096) / 64).cuda()
pinned = torch.ones(2**26).pin_memory()  # 256 MiB


class Recurrent(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(32, width, batch_first=True), nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Any:
        return self.head(self.gru(x)[0][:, -1])


def perceptron(width: int) -> nn.Module:
    hidden = nn.Linear(128 * 32, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 10))


# Initialised here, since hand-written threads would race for the generator.
perceptrons = [perceptron(128 * size) for size in range(1, 9)]
recurrents = [Recurrent(32 * size) for size in range(1, 9)]


def fit(initial: nn.Module, steps: int) -> float:
    model = copy.deepcopy(initial).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(sequences), targets)
        loss.backward()
        optimizer.step()
    return loss.item()


def embed(batch: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        batch = torch.sin(batch @ weights + 1)
    return batch


def smooth(features: Tensor, steps: int) -> Any:
    import cupy

    field = cupy.asarray(features)
    for _ in range(steps):
        field = (field + cupy.roll(field, 1, axis=1)) / 2
    return field


def score(field: Any) -> float:
    return torch.from_dlpack(field).square().mean().item()  # type: ignore[attr-defined]


def upload(steps: int) -> float:
    for _ in range(steps):
        arrived = pinned.to("cuda", non_blocking=True)
    return arrived[:1024].sum().item()


def multiply(steps: int) -> float:
    for _ in range(steps):
        product = matrix @ matrix
    return product.square().mean().item()


def by_hand(jobs: list[Callable[[], float]], with_cupy: bool) -> list[float]:
    """With multithreaded autograd, the backward passes would all queue on one thread."""

    def on_stream(job: Callable[[], float], stream: Any) -> float:
        with torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(False):
            if not with_cupy:
                return job()
            import cupy

            wrap = getattr(cupy.cuda.Stream, "from_external", None)
            with wrap(stream) if wrap else cupy.cuda.ExternalStream(stream.cuda_stream):
                return job()

    return list(pool.map(on_stream, jobs, streams))


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def publish() -> None:
    computes = torch.arange(4, device="cuda").sum().item() == 6
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, CUDA {torch.version.cuda}"
    print(json.dumps({"machine": machine, "computes": computes, "timings": timings}))
