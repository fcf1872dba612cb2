"""The rest of what is timed. Never imported: this source is a cell, after that of the sweeps."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from gpucells.headless.bench.sweeps import WARM_UP, capture

timings: list[tuple[str, str, float, list[float]]] = []
streams = [torch.cuda.Stream() for _ in range(8)]
pool = ThreadPoolExecutor(len(streams))  # kept warm, as the tasks' threads are

batches = [torch.randn(256, 1024).cuda() for _ in range(4)]
weights = (torch.randn(1024, 1024) / 32).cuda()
matrix = (torch.randn(4096, 4096) / 64).cuda()
pinned = torch.ones(2**26).pin_memory()  # 256 MiB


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


def graphed_by_hand(initials: list[nn.Module], steps: int) -> list[float]:
    """One thread captures them all, and then replays them in rotation."""
    runs = [(stream, *capture(initial, stream)) for initial, stream in zip(initials, streams, strict=False)]
    for _ in range(steps - WARM_UP):
        for stream, graph, _, _ in runs:
            torch.cuda.set_stream(stream)
            graph.replay()
    torch.cuda.set_stream(torch.cuda.default_stream())
    torch.cuda.synchronize()
    return [loss.item() for _, _, loss, _ in runs]


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def publish() -> None:
    computes = torch.arange(4, device="cuda").sum().item() == 6
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, CUDA {torch.version.cuda}"
    print(json.dumps({"machine": machine, "computes": computes, "timings": timings}))
