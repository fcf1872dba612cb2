"""From one task to the next, beside the peers."""

import time
from collections.abc import Iterator
from statistics import median

from benchmarks import peers
from benchmarks.kernel import Kernel, kernel
from benchmarks.peers import CHAIN, FLOOR, LARGE, PEERS, REPEATS, SETTLE
from benchmarks.rows import Row, spread

_SETUP = f"""
    %load_ext gpucells
    import os, time, torch
    def first(go):
        while not os.path.exists(go):
            time.sleep(0.01)
        return time.monotonic(), None
    def link(times):
        return times[0], time.monotonic()
    def produce(nbytes):
        tensor = torch.ones(nbytes // 4)
        time.sleep({SETTLE})
        return tensor, tensor.data_ptr(), time.monotonic()
    def consume(made):
        arrived = time.monotonic()
        tensor, place, left = made
        return arrived - left, place != tensor.data_ptr()
"""


def chain(notebook: Kernel) -> float:
    go = notebook.folder / "go"
    notebook.run("%%gputask\ntimes = first('go')", *["%%gputask\ntimes = link(times)"] * CHAIN)
    time.sleep(0.3)
    go.touch()
    notebook.run("%gpuwait")
    go.unlink()
    began, ended = notebook.value("times")
    return (ended - began) / CHAIN


def hand_over(notebook: Kernel, nbytes: int) -> float:
    cells = f"%%gputask\nmade = produce({nbytes})", "%%gputask\ntaken = consume(made)", "%gpuwait", "del made"
    notebook.run(*cells)
    seconds, copied = notebook.value("taken")
    if copied:
        raise RuntimeError("the tensor was copied")
    return seconds


def ours() -> dict[str, float]:
    with kernel(_SETUP) as notebook:
        chains = [chain(notebook) for _ in range(1 + 2)][1:]
        pairs = [(hand_over(notebook, LARGE), hand_over(notebook, 1024)) for _ in range(1 + 3 * REPEATS)][1:]
    large, small = map(median, zip(*pairs, strict=True))
    return {"chain": median(chains), "hand-over": large, "small": small, "copied": False}


def rows(rounds: int) -> Iterator[Row | str]:
    rounds = min(rounds, 3)  # each starts every peer afresh
    results = [{"gpucells": ours()} | {name: peers.measure(name) for name in PEERS} for _ in range(rounds)]

    def times(name: str, measure: str) -> list[float]:
        return [1000 * result[name][measure] for result in results]

    def against_best(label: str, measure: str, at_most: float) -> Row:
        best = min(PEERS.keys() - {FLOOR}, key=lambda name: median(times(name, measure)))
        return Row(label, "ms", times("gpucells", measure), best, times(best, measure), at_most)

    yield against_best(f"One task's end to the next one's start, chain of {CHAIN}", "chain", 0.25)
    yield against_best("Handing over 256 MiB, with no copy", "hand-over", 0.2)
    yield Row("The same", "ms", times("gpucells", "hand-over"), "1 KiB", times("gpucells", "small"), 2)
    yield "| Peer | Chain, ms a task | Handing over 256 MiB, ms | Copied |\n|---|---|---|---|"
    for name in PEERS:
        copied = "Yes" if any(result[name]["copied"] for result in results) else "No"
        yield f"| {name} | {spread(times(name, 'chain'))} | {spread(times(name, 'hand-over'))} | {copied} |"
