"""Gives each word of a magic's line to its option. A word that could belong to two is refused."""

from __future__ import annotations

import argparse
import difflib
import itertools
import re
from typing import NoReturn

from gpucells.jupyter.magics import words
from gpucells.model.errors import BadRequest
from gpucells.model.spec import FILE_PREFIX

_FLAG = re.compile(r"--|-[A-Za-z]|[\u2013\u2014]")
_HELP = {"--help", "-h", "--h", "-help"}
_YES_OR_NO = {"true", "false", "yes", "no", "on", "off"}
_BRACKETED = re.compile(r"\[(?!\d+\])(.*)\]|\((.*?),?\)")  # `[3]` is the name of an unnamed task


class HelpWanted(Exception):
    """Its text is the help."""


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, arguments: str, description: str) -> None:
        usage = f"{prog} {arguments}".rstrip().replace("%", "%%")
        super().__init__(prog, usage, description, add_help=False, allow_abbrev=False)
        self.add_argument("-h", "--help", action="store_true", help="show this text, and do nothing else")

    def error(self, message: str) -> NoReturn:
        raise BadRequest(f"{self.prog}: {message}")

    @property
    def flags(self) -> list[str]:
        return [flag for flag in self._option_string_actions if flag.startswith("--")]

    def parse(self, line: str) -> argparse.Namespace:
        names, *groups = self._grouped(line)
        takes_one_name = any(action.dest == "name" for action in self._actions)
        options = []
        for flag, *values in groups:
            action = self._option_string_actions[flag]
            count = self._length_of_value(action, values, is_named=bool(names))
            join = _listed if _is_list(action) else " ".join
            options.append(f"{flag}={join(values[:count])}" if count else flag)
            if takes_one_name and values[count:]:
                self._check_name(" ".join([flag, *values[:count]]), values[count])
            names += values[count:]
        if not takes_one_name:
            names = [name.strip() for name in _listed(names).split(",") if name.strip()]
        given, extra = self.parse_known_args([*options, *names])
        if extra:
            advice = "A task has one name, with no spaces." if takes_one_name else "See --help."
            self.error(f"did not expect '{extra[0]}'. {advice}")
        return given

    def _grouped(self, line: str) -> list[list[str]]:
        """The words before the first option, and then each option with the words after it."""
        typed = list(words.split(line))
        if any(word.typed in _HELP for word in typed):
            raise HelpWanted(self.format_help())
        groups: list[list[str]] = [[]]
        for word in typed:
            try:
                text = word.typed if word.is_python else words.unquoted(word.typed)
            except ValueError as error:
                self.error(str(error))
            if _FLAG.match(text):
                flag, _, text = text.partition("=")
                if flag not in self.flags:
                    self.error(f"unknown option {flag}. {self._nearest(flag)}")
                groups.append([flag, text] if text else [flag])
            elif not (groups[1:] and len(groups[-1]) == 1 and text.startswith("=")):
                groups[-1].append(text)
            elif text != "=":
                groups[-1].append(text[1:])
        return groups

    def _length_of_value(self, action: argparse.Action, values: list[str], is_named: bool) -> int:
        """How many of the words after an option are its value."""
        if action.nargs == 0 or not values:
            return 0
        if not _is_list(action):  # `10 min` and `1h 30min` are one value each
            fitting = (n for n in range(len(values), 1, -1) if _accepts(action, " ".join(values[:n])))
            return next(fitting, 1)
        flag = action.option_strings[0]
        for before, word in itertools.pairwise(values):
            if before.endswith(",") or word.startswith((",", FILE_PREFIX)):
                continue
            if FILE_PREFIX in before:
                self.error(f"'{word}' could be part of {before}. Put the path in quotes, or add a comma.")
            if not is_named:
                self.error(
                    f"'{word}' could be the task's name or belong to {flag}. "
                    f"Write `{flag} {before},{word}`, or put the name first."
                )
        return len(values)

    def _check_name(self, option: str, word: str) -> None:
        """A name may follow an option only where it cannot be meant as the rest of its value."""
        is_open = option.startswith("--map") and option[-1] not in ")]}'\""
        is_number = re.fullmatch(r"\S+ [\d./]+", option)
        if is_open or is_number or not word[:1].isidentifier() or word.lower() in _YES_OR_NO:
            self.error(
                f"did not expect '{word}' after `{option}`. If it is the task's name, put it first. "
                "--help shows how to write each option."
            )

    def _nearest(self, flag: str) -> str:
        flag = "--" + flag.lstrip("-\u2013\u2014")
        longer = [known for known in self.flags if known.startswith(flag)]
        if close := longer or difflib.get_close_matches(flag, self.flags, 1):
            return f"Did you mean {close[0]}?"
        return f"The options are {', '.join(self.flags)}."


def _is_list(action: argparse.Action) -> bool:
    return isinstance(action, argparse._ExtendAction)


def _accepts(action: argparse.Action, text: str) -> bool:
    try:
        return action.choices is None and callable(action.type) and action.type(text) is not None
    except argparse.ArgumentTypeError:
        return False


def _listed(values: list[str]) -> str:
    """With commas, whether it was typed as `a b`, `a, b` or `[a, b]`."""
    text = ""
    for value in values:
        text += value if not text or text.endswith(",") or value.startswith(",") else f",{value}"
    found = _BRACKETED.fullmatch(text)
    return (found[1] or found[2] or "") if found else text
