"""The options of `%%gputask`, declared once for parsing, help and completion."""

from __future__ import annotations

import argparse
import difflib
import re
import shlex
from typing import NoReturn

from gpucells.model.errors import BadRequest
from gpucells.model.spec import FILE_PREFIX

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
    ):
        add(flag, type=kind, action="extend", default=[], metavar=metavar, help=explanation)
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
BY_MAGIC = {"gputask": TASK, "gputasks": TASKS, "gpuwhy": WHY, "gpuwait": WAIT, "gpucancel": CANCEL}
