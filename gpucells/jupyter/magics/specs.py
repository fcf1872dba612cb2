"""From the parsed options of `%%gputask` to a spec. Options that contradict each other are refused."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Iterator
from fractions import Fraction

from gpucells.jupyter.magics import words
from gpucells.jupyter.magics.options import PRIORITIES
from gpucells.model.errors import BadRequest
from gpucells.model.spec import (
    ANY,
    CPU,
    DEFAULT_SHARE,
    RAY,
    WORKER_BACKENDS,
    Hints,
    Resources,
    TaskSpec,
)


def build(
    given: argparse.Namespace, count: int, cell: str, exact_random: bool, require_gpu: bool
) -> TaskSpec:
    """`cell` recognises the task if it has no name."""
    for problem in _contradictions(given):
        raise BadRequest(f"%%gputask: {problem}")
    default = Fraction(1, given.concurrency) if given.concurrency else DEFAULT_SHARE
    copy = _once(given.copy)
    return TaskSpec(
        name=given.name or f"[{count}]",
        identity=given.name or f"#{cell}",
        count=count,
        after=tuple(given.after),
        hints=Hints(tuple(given.reads), tuple(given.writes), (*given.readonly, *copy), copy),
        replace=given.replace,
        exact_random=exact_random,
        resources=Resources(
            gpus=default if given.gpus is None else given.gpus,
            memory=given.mem,
            memory_limit=given.mem_limit,
            sms=given.sms,
            priority=PRIORITIES[given.priority],
            device=given.device,
            mig=given.mig,
            required=require_gpu,
        ),
        copy=copy,
        map=dataclasses.replace(given.map[0], concurrency=given.concurrency) if given.map else None,
        scatter=_once(given.scatter),
        collect=_once(given.collect),
        timeout=given.timeout,
        retries=given.retries or 0,
        backend=given.backend,
        cache=given.cache,
        seed=given.seed,
        resume=given.resume,
        keep_going=given.keep_going,
    )


def with_line(spec: TaskSpec, line: str) -> TaskSpec:
    """Less its comment, so that options can be added at the end."""
    return dataclasses.replace(spec, line="".join(words.parts(words.tidy(line))).strip())


def without_work(spec: TaskSpec) -> TaskSpec:
    """For a cell whose code is commented out. Other cells may still name it in `--after`."""
    idle = dataclasses.replace(spec, hints=Hints(), resources=Resources(gpus=Fraction(0)), backend=None)
    return dataclasses.replace(idle, copy=(), map=None, scatter=(), collect=(), cache=False)


def _once(names: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


def _contradictions(given: argparse.Namespace) -> Iterator[str]:
    several = (given.gpus or 0) > 1
    unpacked = {name for each in given.map for name in each.variables} - {"_"}
    rules = (
        (len(given.map) > 1, '--map is given twice. For a grid, write --map "x,y=itertools.product(a, b)".'),
        (
            given.map and given.scatter,
            "--map and --scatter cannot be combined. Use `--map ... --device any`.",
        ),
        (
            given.concurrency and not given.map,
            "--concurrency needs --map. To limit all tasks, set GPUCells.max_parallel.",
        ),
        (given.keep_going and not given.map, "--keep-going needs --map. Other tasks go on by themselves."),
        (
            given.sms and given.backend in WORKER_BACKENDS,
            "--sms confines a stream of the kernel, so it needs `--backend thread`.",
        ),
        (
            given.backend == RAY and (given.mig or given.device not in (None, ANY, CPU) or several),
            "Ray chooses the GPU, so `--backend ray` takes no --mig, named --device or --gpus above 1.",
        ),
        (given.device and given.mig, "--device and --mig both name a place. Give one of them."),
        (
            given.scatter and (given.mig or given.device not in (None, ANY) or several),
            "--scatter uses every GPU, so it takes no --device, --mig or number of GPUs.",
        ),
        (
            several and (given.mig or given.sms),
            "--gpus above 1 takes whole GPUs, so it takes no --mig or --sms.",
        ),
        (
            given.device == CPU and (several or given.sms or given.mem or given.mem_limit),
            "--device cpu reserves nothing on a GPU. Remove --mem, --mem-limit, --sms and a number of GPUs.",
        ),
        (
            given.mem
            and given.mem_limit
            and given.mem.relative == given.mem_limit.relative
            and given.mem.amount > given.mem_limit.amount,
            "--mem reserves more than --mem-limit allows. Lower --mem, or raise --mem-limit.",
        ),
        (
            unpacked & set(given.copy) and unpacked - set(given.copy),
            f"--copy takes an item of --map whole. Write `--copy {','.join(sorted(unpacked))}`.",
        ),
        (
            set(given.copy) & set(given.scatter),
            "--scatter already copies its variables. Remove them from --copy.",
        ),
        (
            set(given.copy) & set(given.writes),
            "a variable under --copy is never changed. Remove it from --writes.",
        ),
    )
    return (problem for broken, problem in rules if broken)
