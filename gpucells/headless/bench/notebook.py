"""The benchmark as a notebook: each workload in three ways, round after round."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources

from nbformat import NotebookNode, v4

WAYS = PLAIN, TASKS, BY_HAND = "plain cells", "gpucells", "by hand"
SWEEPS = "Sweep of eight MLPs", "Sweep of eight GRUs"
PUBLISH = "publish()"


@dataclass(frozen=True, slots=True)
class _Workload:
    name: str
    jobs: list[list[str]]  # each is a chain of expressions, in which {} is the one before
    with_cupy: bool = False


def build(rounds: int, scale: float, has_cupy: bool) -> NotebookNode:
    """The timings are printed after each workload, in case a later one fails. Round 0 warms up."""
    cells = ["%load_ext gpucells", resources.files(__package__).joinpath("workloads.py").read_text("utf-8")]
    for workload in _workloads(scale):
        if has_cupy or not workload.with_cupy:
            for number in range(1 + rounds):
                cells.append(f"print('{workload.name}: {f'round {number}' if number else 'warming up'}')")
                for at in range(len(WAYS)):  # they take turns to go first
                    cells += _timed(workload, WAYS[(number + at) % len(WAYS)])
            # The caches of 17 streams could fill a small GPU, and be freed in the middle of a timing.
            cells += [PUBLISH, "torch.cuda.empty_cache()"]
    notebook: NotebookNode = v4.new_notebook(cells=[v4.new_code_cell(cell) for cell in cells])
    return notebook


def _workloads(scale: float) -> Iterator[_Workload]:
    def steps(count: int) -> int:
        return math.ceil(count * scale)

    yield _Workload(SWEEPS[0], [[f"fit(perceptrons[{at}], {steps(1000)})"] for at in range(8)])
    yield _Workload(SWEEPS[1], [[f"fit(recurrents[{at}], {steps(200)})"] for at in range(8)])
    yield _Workload("Copy beside compute", [[f"upload({steps(200)})"], [f"multiply({steps(400)})"]])
    stages = f"smooth({{}}, {steps(2000)})", "score({})"
    chains = [[f"embed(batches[{at}], {steps(4000)})", *stages] for at in range(4)]
    yield _Workload("torch to CuPy pipeline", chains, with_cupy=True)


def _timed(workload: _Workload, way: str) -> Iterator[str]:
    yield "began = now()"
    if way == BY_HAND:
        jobs = ", ".join(f"lambda: {_nested(job)}" for job in workload.jobs)
        yield f"results = by_hand([{jobs}], {workload.with_cupy})"
        results = "results"
    else:
        magic = "%%gputask\n" if way == TASKS else ""
        for number, job in enumerate(workload.jobs):
            for stage, expression in enumerate(job):
                yield f"{magic}job{number}_{stage} = {expression.format(f'job{number}_{stage - 1}')}"
        results = f"[{', '.join(f'job{number}_{len(job) - 1}' for number, job in enumerate(workload.jobs))}]"
    yield f"timings.append(({workload.name!r}, {way!r}, now() - began, {results}))"


def _nested(job: list[str]) -> str:
    return job[-1].format(_nested(job[:-1])) if job else ""
