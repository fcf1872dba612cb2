"""Long queues of tasks that each end in `results[key] = ...`, behind one that holds them all up."""

import time
from collections.abc import Iterator
from statistics import median

from benchmarks.kernel import kernel
from benchmarks.rows import Row

_SETUP = """
    %load_ext gpucells
    import os, threading, time
    results = {}
    def hold():
        while not os.path.exists("go"):
            time.sleep(0.01)
"""
_PLAIN, _WAIT = "len(results)", "%gpuwait"
_SETTLE = 1.5  # seconds for the last cell to begin its wait


def _drain(count: int, last: str) -> tuple[float, float]:
    """Milliseconds a task from the end of the first, and for an independent task before then."""
    with kernel(_SETUP, "%%gputask\nbegan = hold() or time.monotonic()\nresults[-1] = 0") as notebook:
        notebook.run(*(f"%%gputask\nvalue = {key} ** 2\nresults[{key}] = value" for key in range(count)))
        time.sleep(_SETTLE)
        independent = notebook.run("%%gputask --wait\nother = 1")
        notebook.run(f"threading.Timer({_SETTLE}, open, ['go', 'w']).start()", last)
        seconds, keys = notebook.value("time.monotonic() - began, list(results)")
    if keys != list(range(-1, count)):
        raise RuntimeError("the tasks stored their results out of order")
    return 1000 * seconds / count, 1000 * independent


def rows(rounds: int) -> Iterator[Row | str]:
    """Of 1,000 tasks, half have a thread and begin before the clock starts, which lowers their cost."""
    ways = (1000, _PLAIN), (1000, _WAIT), (3000, _PLAIN), (6000, _PLAIN)
    results = [[_drain(*way) for way in ways] for _ in range(min(rounds, 2))]
    plain, waited, longer, longest = ([each[0] for each in way] for way in zip(*results, strict=True))
    label = "1,000 tasks that store into one dict, with a plain cell waiting, each"
    yield Row(label, "ms", plain, "`%gpuwait`", waited, 1.2)
    yield Row("The same with 3,000", "ms", longer, "1,000", plain, 1.2)
    yield Row("The same with 6,000", "ms", longest, "3,000", longer, 1.2)
    for at in (0, -1):
        independent = median(each[at][1] for each in results)
        yield f"An independent task took {independent:.0f} ms behind {ways[at][0]:,} waiting ones."
