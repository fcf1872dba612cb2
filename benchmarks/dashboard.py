"""What an open dashboard's sampling costs. Without a GPU: tests/nogpu/run python benchmarks/dashboard.py"""

import argparse
import statistics
import threading
import time

from IPython.core.interactiveshell import InteractiveShell

from gpucells.jupyter import extension

LAUNCH_BOUND = """%%gputask --wait
x = torch.ones(8, device=device)
end = time.monotonic() + {seconds}
while time.monotonic() < end:
    y = x + 1
"""


def beside_a_task(shell: InteractiveShell, seconds: float, title: str) -> None:
    """The sampler's thread holds the GIL for no longer than the processor time that it takes."""
    session, readings = extension.session, []
    assert session is not None
    opened = threading.Event()

    def listen(_: object) -> None:
        readings.append((time.monotonic(), time.thread_time()))
        opened.set()

    close = session.sampler.subscribe(listen)
    opened.wait()
    began = time.monotonic()
    shell.run_cell(LAUNCH_BOUND.format(seconds=seconds)).raise_error()
    during = [reading for reading in readings if began <= reading[0]]
    close()
    wall, processor = (last - first for first, last in zip(during[0], during[-1], strict=True))
    print(f"{title:42} {processor / wall:6.2%} of the wall time, {len(during)} samples")


def time_per_sample(title: str) -> None:
    assert extension.session is not None
    times = []
    for _ in range(50):
        began = time.thread_time()
        extension.session.runtime.overview()
        times.append((time.thread_time() - began) * 1000)
    print(f"{title:42} {statistics.median(times):6.2f} ms a sample; the first took {times[0]:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15, help="how long the task runs, at least 5")
    parser.add_argument("--tasks", type=int, default=10_000, help="how many finished tasks")
    given = parser.parse_args()
    if given.seconds < 5:
        parser.error("--seconds must be at least 5, to span several samples")
    shell = InteractiveShell.instance()
    shell.run_cell(
        "%load_ext gpucells\nimport time, torch\ndevice = 'cuda' if torch.cuda.is_available() else 'cpu'"
    ).raise_error()
    shell.run_cell("%%gputask --wait\nx = torch.ones(8, device=device)").raise_error()
    time_per_sample("1 finished task")
    beside_a_task(shell, given.seconds, "beside a launch-bound task")
    began = time.perf_counter()
    for _ in range(given.tasks):
        shell.run_cell_magic("gputask", "--wait", "pass")
    print(f"{'an empty task, submit to end':42} {(time.perf_counter() - began) / given.tasks * 1000:6.2f} ms")
    time_per_sample(f"{given.tasks:,} finished tasks")
    shell.user_ns.update({f"v{n}": [n] for n in range(100_000)})
    shell.run_cell("globals().update({f't{n}': torch.empty(8, device=device) for n in range(2_000)})")
    beside_a_task(shell, given.seconds, "those, 100,000 lists and 2,000 tensors")


if __name__ == "__main__":
    main()
