"""One process for each run of a sweep. They are kept between rounds, so their start is not timed."""

from __future__ import annotations

import functools
import multiprocessing
import runpy
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

_processes: list[ProcessPoolExecutor] = []


def evaluate_apart(expressions: list[str]) -> list[float]:
    while len(_processes) < len(expressions):
        _processes.append(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
    evaluate = functools.partial(_evaluate, with_cudnn=torch.backends.cudnn.enabled)  # as in the notebook
    runs = [process.submit(evaluate, each) for process, each in zip(_processes, expressions, strict=False)]
    return [run.result() for run in runs]


def end() -> None:
    while _processes:
        _processes.pop().shutdown()


def _evaluate(expression: str, with_cudnn: bool) -> float:
    torch.backends.cudnn.enabled = with_cudnn
    return float(eval(expression, _sweeps()))


@functools.cache
def _sweeps() -> dict[str, Any]:
    return runpy.run_path(str(Path(__file__).with_name("sweeps.py")))
