"""The benchmark as a notebook: each workload in several ways, round after round."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources

from nbformat import NotebookNode, v4

WAYS = PLAIN, TASKS, BY_HAND, PROCESSES, EAGER = (
    "plain cells",
    "gpucells",
    "by hand",
    "processes",
    "eager cells",
)
SWEEPS = "Sweep of eight MLPs", "Sweep of eight GRUs"
GRAPHED = "Graphed sweep of eight small MLPs"
PUBLISH = "publish()"


@dataclass(frozen=True, slots=True)
class _Workload:
    name: str
    jobs: list[list[str]]  # each is a chain of expressions, in which {} is the one before
    ways: tuple[str, ...] = (PLAIN, TASKS, BY_HAND)
    with_cupy: bool = False
    by_hand: str = ""  # an expression, if it is not the jobs on threads
    eager: tuple[str, ...] = ()  # the jobs without graphs


def build(rounds: int, quick: bool, has_cupy: bool) -> NotebookNode:
    """The timings are printed after each workload, in case a later one fails. Round 0 warms up."""
    files = resources.files(__package__)
    cells = ["%load_ext gpucells", f"from {__package__} import processes"]
    cells += [files.joinpath(name).read_text("utf-8") for name in ("sweeps.py", "workloads.py")]
    for workload in _workloads(quick):
        if has_cupy or not workload.with_cupy:
            if PROCESSES not in workload.ways:
                cells.append("processes.end()")
            for number in range(1 + rounds):
                cells.append(f"print('{workload.name}: {f'round {number}' if number else 'warming up'}')")
                for at in range(len(ways := workload.ways)):  # they take turns to go first
                    cells += _timed(workload, ways[(number + at) % len(ways)])
            # The caches of 17 streams could fill a small GPU, and be freed in the middle of a timing.
            cells += [PUBLISH, "torch.cuda.empty_cache()"]
    notebook: NotebookNode = v4.new_notebook(cells=[v4.new_code_cell(cell) for cell in cells])
    return notebook


def _workloads(quick: bool) -> Iterator[_Workload]:
    def steps(count: int) -> int:
        return math.ceil(count / 100) if quick else count

    runs, ways = range(2 if quick else 8), (PLAIN, TASKS, BY_HAND, PROCESSES)
    yield _Workload(SWEEPS[0], [[f"fit(perceptrons[{at}], sequences, {steps(1000)})"] for at in runs], ways)
    yield _Workload(SWEEPS[1], [[f"fit(recurrents[{at}], sequences, {steps(200)})"] for at in runs], ways)
    yield _Workload(
        GRAPHED,
        [[f"fit_graphed(small[{at}], {steps(5000)})"] for at in runs],
        WAYS,
        by_hand=f"graphed_by_hand(small[:{len(runs)}], {steps(5000)})",
        eager=tuple(f"fit(small[{at}], features, {steps(5000)})" for at in runs),
    )
    yield _Workload("Copy beside compute", [[f"upload({steps(200)})"], [f"multiply({steps(400)})"]])
    stages = f"smooth({{}}, {steps(2000)})", "score({})"
    chains = [[f"embed(batches[{at}], {steps(4000)})", *stages] for at in range(4)]
    yield _Workload("torch to CuPy pipeline", chains, with_cupy=True)


def _timed(workload: _Workload, way: str) -> Iterator[str]:
    yield "began = now()"
    results = "results"
    if way == BY_HAND:
        on_threads = ", ".join(f"lambda: {_nested(job)}" for job in workload.jobs)
        yield f"results = {workload.by_hand or f'by_hand([{on_threads}], {workload.with_cupy})'}"
    elif way == PROCESSES:
        yield f"results = processes.evaluate_apart({list(map(_nested, workload.jobs))})"
    else:
        magic = "%%gputask\n" if way == TASKS else ""
        jobs = [[each] for each in workload.eager] if way == EAGER else workload.jobs
        for number, job in enumerate(jobs):
            for stage, expression in enumerate(job):
                yield f"{magic}job{number}_{stage} = {expression.format(f'job{number}_{stage - 1}')}"
        results = f"[{', '.join(f'job{number}_{len(job) - 1}' for number, job in enumerate(jobs))}]"
    yield f"timings.append(({workload.name!r}, {way!r}, now() - began, {results}))"


def _nested(job: list[str]) -> str:
    return job[-1].format(_nested(job[:-1])) if job else ""
