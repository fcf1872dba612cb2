"""The options of `%%gputask`, declared once for parsing, help and completion."""

from __future__ import annotations

import argparse
import difflib
import keyword
import re
import shlex
from collections.abc import Callable
from fractions import Fraction
from typing import NoReturn, TypeVar

from gpucells.model.devices import profile_of
from gpucells.model.errors import BadRequest
from gpucells.model.spec import BACKENDS, FILE_PREFIX, Mapping
from gpucells.model.units import parse_seconds, parse_size

T = TypeVar("T")
PRIORITIES = {"high": 1, "normal": 0, "low": -1}
_BARE_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_NAME = re.compile(r"[^\W\d][\w.=+-]*|\d[\w.=+-]*[^\d][\w.=+-]*")
_LONGEST_NAME = 100


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise BadRequest(f"{self.prog.replace('%%', '%')}: {message}")

    @property
    def flags(self) -> list[str]:
        return list(self._option_string_actions)

    def parse(self, line: str) -> argparse.Namespace:
        lexer = shlex.shlex(line, posix=True)
        lexer.whitespace_split, lexer.escape, lexer.commenters = (
            True,
            "",
            "",
        )  # Windows paths have backslashes
        try:
            words = list(lexer)
        except ValueError as error:
            self.error(f"{str(error).lower()} in: {line}")
        words = words[: next((i for i, word in enumerate(words) if word.startswith("#")), None)]
        for at in range(len(words) - 1, 0, -1):  # argparse would take `-1GiB` for another option
            if re.match(r"-[\d.]", words[at]) and words[at - 1] in self.flags:
                words[at - 1 : at + 1] = [f"{words[at - 1]}={words[at]}"]
        for word in words:
            flag = word.partition("=")[0]
            if re.match(r"--|-[A-Za-z]|[\u2013\u2014]", flag) and flag not in self.flags:
                self.error(f"unknown option {flag}. {self._nearest(flag)}")
        options, extra = self.parse_known_args(words)
        if extra:
            self.error(
                f"did not expect '{extra[0]}'. A task has one name, and lists are written a,b with no spaces."
            )
        return options

    def _nearest(self, flag: str) -> str:
        flag = "--" + flag.lstrip("-\u2013\u2014")
        longer = [known for known in self.flags if known.startswith(flag)]
        if close := longer or difflib.get_close_matches(flag, self.flags, 1):
            return f"Did you mean {close[0]}?"
        return f"The options are {', '.join(self.flags)}." if self.flags else "It has no options."


def _task_name(word: str) -> str:
    if not _NAME.fullmatch(word) or len(word) > _LONGEST_NAME:
        raise argparse.ArgumentTypeError(
            f"'{word[:_LONGEST_NAME]}' cannot name a task. Use up to {_LONGEST_NAME} letters, digits and "
            "_ . - + =, and not digits alone, which mean an execution count."
        )
    return word


def _words(text: str) -> list[str]:
    words = [word.strip() for word in text.split(",")]
    if not all(words):
        raise argparse.ArgumentTypeError(f"'{text}' has an empty item. Write a,b with no spaces.")
    return words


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


def _mapping(text: str) -> Mapping:
    variable, _, expression = (part.strip() for part in text.partition("="))
    form = 'Write v=EXPR as one word, in quotes if it has spaces or quotes: --map "lr=[0.1, 0.01]".'
    if not variable.isidentifier() or keyword.iskeyword(variable):
        raise argparse.ArgumentTypeError(f"'{text}' does not start with a variable. {form}")
    try:
        compile(expression, "--map", "eval", dont_inherit=True)
    except (SyntaxError, ValueError):
        raise argparse.ArgumentTypeError(f"'{expression}' is not a Python expression. {form}") from None
    return Mapping(variable, expression)


def _task_parser() -> Parser:
    parser = Parser("%%%%gputask")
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
        ("--scatter", _variables, "x,y", "run the body once per GPU, on a share of the rows of these"),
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
        type=_mapping,
        action="append",
        default=[],
        metavar="v=EXPR",
        help="run the body once per item, concurrently",
    )
    add("--priority", choices=list(PRIORITIES), default="normal", help="queue order and stream priority")
    add(
        "--backend",
        choices=BACKENDS,
        help="where it runs. Default: a thread of the kernel, or a process if its MIG slice needs one",
    )
    add("--cache", action="store_true", help="reuse the stored results if code and inputs are unchanged")
    add("--resume", action="store_true", help="take the task's checkpoint even if its inputs have changed")
    add("--keep-going", action="store_true", help="run the other items of --map after one has failed")
    add("--wait", action="store_true", help="block until the task ends")
    add("--replace", action="store_true", help="first cancel this task's earlier run, if it is unfinished")
    return parser


def _names_parser(magic: str, how_many: str) -> Parser:
    parser = Parser(f"%%{magic}")
    parser.add_argument("names", nargs=how_many, metavar="NAME")
    return parser


TASK = _task_parser()
TASKS = Parser("%%gputasks")
WHY = _names_parser("gpuwhy", "*")
WAIT = _names_parser("gpuwait", "*")
CANCEL = _names_parser("gpucancel", "*")
CANCEL.add_argument("--all", action="store_true")
DASH = Parser("%%gpudash")
_DASH_MODES = DASH.add_mutually_exclusive_group()
_DASH_MODES.add_argument("--text", action="store_true")
_DASH_MODES.add_argument("--close", action="store_true")
BY_MAGIC = {
    "gputask": TASK,
    "gputasks": TASKS,
    "gpuwhy": WHY,
    "gpuwait": WAIT,
    "gpucancel": CANCEL,
    "gpudash": DASH,
}
