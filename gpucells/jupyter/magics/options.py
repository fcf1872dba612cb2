"""The options of the magics, declared once for parsing, help and completion."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from fractions import Fraction
from typing import TypeVar

from gpucells.jupyter.magics import words
from gpucells.jupyter.magics.parser import Parser
from gpucells.model.devices import profile_of
from gpucells.model.spec import BACKENDS, FILE_PREFIX
from gpucells.model.units import parse_seconds, parse_size

T = TypeVar("T")
PRIORITIES = {"high": 1, "normal": 0, "low": -1}
_BARE_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_NAME = re.compile(r"[^\W\d][\w.=+-]*|\d[\w.=+-]*[^\d][\w.=+-]*")
_LONGEST_NAME = 100


def _task_name(word: str) -> str:
    if not _NAME.fullmatch(word) or len(word) > _LONGEST_NAME:
        raise argparse.ArgumentTypeError(
            f"'{word[:_LONGEST_NAME]}' cannot name a task. Use up to {_LONGEST_NAME} letters, digits and "
            "_ . - + =, and not digits alone, which mean an execution count."
        )
    return word


def _words(text: str) -> list[str]:
    items = [item.strip() for item in text.split(",")]
    if not all(items):
        raise argparse.ArgumentTypeError(f"'{text}' has an empty item. Write a,b.")
    return items


def _variables(text: str) -> list[str]:
    for word in _words(text):
        if not word.isidentifier():
            raise argparse.ArgumentTypeError(f"'{word}' is not the name of a variable.")
    return _words(text)


def _variables_or_files(text: str) -> list[str]:
    for word in _words(text):
        if not word.isidentifier() and not (word.startswith(FILE_PREFIX) and word != FILE_PREFIX):
            raise argparse.ArgumentTypeError(
                f"'{word}' is not a variable. For a file, write {FILE_PREFIX}PATH."
            )
    return _words(text)


def _checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    def check(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return check


def _whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,10}", text) or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from {least} to {most}.")
        return int(text)

    return parse


def _gpus(text: str) -> Fraction:
    if re.fullmatch(r"\d{1,3}/[1-9]\d{0,5}|\d{1,3}(\.\d{0,20})?|\.\d{1,20}", text):
        # `{1/3}` expands to a float, three of which must still fit.
        amount = Fraction(text).limit_denominator(1_000_000)
        if (amount <= 1 or amount.denominator == 1) and bool(amount) == bool(Fraction(text)):
            return amount
    raise argparse.ArgumentTypeError(
        f"'{text}' is neither a share, such as 0.25 or 1/3, nor a number of GPUs. "
        "A share is 0, or from 0.000001 to 1."
    )


def _device(text: str) -> str:
    if re.fullmatch(r"any|cpu|cuda(:[0-9]{1,3})?|(GPU|MIG)-[\w/-]+", text):
        return text
    if _BARE_UUID.fullmatch(text):  # as torch prints it
        return f"GPU-{text}"
    nearest = f"cuda:{found[0]}" if (found := re.search(r"\d+$", text)) else "cuda:0"
    raise argparse.ArgumentTypeError(f"'{text}' is not a device. Write {nearest}, a UUID, cpu or any.")


def _mig(text: str) -> str:
    if profile := profile_of(text):
        return profile
    if re.fullmatch(r"any|MIG-[\w/-]+", text):
        return text
    raise argparse.ArgumentTypeError(
        f"'{text}' is not a MIG slice. Write a profile such as 1g.5gb, a UUID, or any."
    )


def _task_parser() -> Parser:
    parser = Parser(
        "%%gputask",
        "[NAME] [options]",
        "Run this cell in the background, on its own CUDA stream. It runs beside every cell that it does "
        "not depend on, and shares the notebook's objects in place. Dependencies are inferred, and later "
        "cells wait by themselves for what they need.",
    )
    add = parser.add_argument
    add(
        "name",
        nargs="?",
        type=_task_name,
        metavar="NAME",
        help="for --after, %%gpuwhy, %%gpuwait and %%gpucancel",
    )
    for flag, kind, metavar, explanation in (
        ("--after", _words, "A,B", "start once these tasks have succeeded and left the device"),
        ("--reads", _variables_or_files, "x,y", "variables, or file:PATH, that it reads unseen"),
        ("--writes", _variables_or_files, "x,y", "variables, or file:PATH, that it changes unseen"),
        ("--readonly", _variables, "m,n", "variables that it does not change, though it would be assumed to"),
        ("--copy", _variables, "x,y", "inside this task, these inputs are copies on its device"),
        ("--scatter", _variables, "x,y", "run the body once per GPU, on a shard of the rows of these"),
        ("--collect", _variables, "a,b", "the names that survive: lists after --map, joined after --scatter"),
    ):
        add(flag, type=kind, action="extend", default=[], metavar=metavar, help=explanation)
    for flag, parse, metavar, explanation in (
        (
            "--gpus",
            _gpus,
            "F",
            "how much GPU to reserve. Default 1/8; 1 runs alone; 2 takes two; 0 needs none",
        ),
        ("--mem", _checked(parse_size), "SIZE", "extra device memory to reserve: 512MiB, 2GB, 3Gi, 25%%"),
        ("--mem-limit", _checked(parse_size), "SIZE", "stop this task when it is found above SIZE"),
        ("--sms", _whole(1, 9999), "N", "confine its kernels to N multiprocessors of their own"),
        ("--device", _device, "D", "cuda:1, a UUID, cpu, or any to let the scheduler choose"),
        ("--mig", _mig, "P", "a MIG slice: a profile such as 1g.5gb, a UUID, or any"),
        (
            "--concurrency",
            _whole(1, 512),
            "N",
            "run at most N items of --map at once, each with a share of 1/N",
        ),
        (
            "--timeout",
            _checked(parse_seconds),
            "90s",
            "fail after this much running time, for each attempt and item",
        ),
        (
            "--seed",
            _whole(0, 2**32 - 1),
            "N",
            "draw its own random numbers, as after seeding every library with N",
        ),
        ("--retries", _whole(0, 1000), "N", "try again after a failure, up to N times"),
    ):
        add(flag, type=parse, metavar=metavar, help=explanation)
    add(
        "--map",
        type=_checked(words.mapping),
        action="append",
        default=[],
        metavar="v=EXPR",
        help="run the body once per item, concurrently; a,b=EXPR unpacks each",
    )
    add(
        "--priority",
        type=str.lower,
        choices=list(PRIORITIES),
        default="normal",
        help="queue order and stream priority",
    )
    add(
        "--backend",
        type=str.lower,
        choices=BACKENDS,
        help="where it runs. Default: a thread of the kernel, or a process if its MIG slice needs one",
    )
    add("--cache", action="store_true", help="reuse the stored results if code and inputs are unchanged")
    add("--resume", action="store_true", help="take the task's checkpoint even if its inputs have changed")
    add("--keep-going", action="store_true", help="run the other items of --map after one has failed")
    add("--wait", action="store_true", help="block until the task ends")
    add("--replace", action="store_true", help="first cancel this task's earlier run, if it is unfinished")
    return parser


def _names_parser(magic: str, arguments: str, description: str) -> Parser:
    parser = Parser(magic, arguments, description)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a task's name, or its execution count")
    return parser


TASK = _task_parser()
TASKS = Parser("%gputasks", "", "Show a table of the tasks.")
WHY = _names_parser(
    "%gpuwhy", "[NAME...]", "Say what a task waited for and what would lift each wait. Default: the newest."
)
WAIT = _names_parser(
    "%gpuwait", "[NAME...]", "Wait for these tasks, or all, and raise any failure that is still unseen."
)
CANCEL = _names_parser(
    "%gpucancel", "NAME... | --all", "Stop tasks at their next Python instruction. It does not wait."
)
CANCEL.add_argument("--all", action="store_true", help="every unfinished task")
DASH = Parser(
    "%gpudash", "[--text | --close]", "Show GPU memory, tasks, their timeline and dependencies, live."
)
_DASH_MODES = DASH.add_mutually_exclusive_group()
_DASH_MODES.add_argument("--text", action="store_true", help="print them once, as a terminal always does")
_DASH_MODES.add_argument("--close", action="store_true", help="close every dashboard")
BY_MAGIC = {
    "gputask": TASK,
    "gputasks": TASKS,
    "gpuwhy": WHY,
    "gpuwait": WAIT,
    "gpucancel": CANCEL,
    "gpudash": DASH,
}
