"""File paths of which only parts are known before the cell runs."""

from __future__ import annotations

import os
import re

WILDCARD = "\0"  # no real path holds it
_OWN_NAME = 2 * WILDCARD  # of a file that no other writer chooses
_GLOB = re.compile(r"(\*\*/|[*?\0]|\[[^/\]]+\])+")


def normalise(pattern: str) -> str:
    if pattern.startswith(WILDCARD):
        return re.sub(f"{WILDCARD}+", WILDCARD, pattern)
    head, wildcard, rest = _GLOB.sub(WILDCARD, pattern).partition(WILDCARD)
    if not wildcard:
        return os.path.realpath(os.path.expanduser(head))
    folder, start = os.path.split(os.path.expanduser(head))
    return os.path.join(os.path.realpath(folder), start) + wildcard + rest


def added_to(folder: str) -> str:
    """The pattern of new files with names of their own, as a logger makes."""
    whole = normalise(folder)
    return whole.partition(WILDCARD)[0] + _OWN_NAME if WILDCARD in whole else os.path.join(whole, _OWN_NAME)


def may_overlap(left: str, right: str) -> bool:
    """Whether two normalised patterns can name one file, or a folder and something in it."""
    if WILDCARD not in left and WILDCARD not in right:
        left, right = os.path.join(left, ""), os.path.join(right, "")
        return left.startswith(right) or right.startswith(left)
    if left.endswith(_OWN_NAME) and right.endswith(_OWN_NAME):
        return False
    heads = sorted((left.partition(WILDCARD)[0], right.partition(WILDCARD)[0]), key=len)
    if not heads[1].startswith(heads[0]):
        return False
    endings = [os.path.splitext("x" + pattern.rpartition(WILDCARD)[2])[1] for pattern in (left, right)]
    if not all(endings) or endings[0] == endings[1]:
        return True
    return any(WILDCARD not in pattern and os.path.isdir(pattern) for pattern in (left, right))


def shown(pattern: str) -> str:
    here = os.path.join(os.getcwd(), "")
    return pattern.removeprefix(here).replace(_OWN_NAME, "*").replace(WILDCARD, "*")
