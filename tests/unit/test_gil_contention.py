"""Which threads are examined for a fight over the GIL."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpucells.gil import clocks
from gpucells.gil.contention import CellThread


def work(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


@pytest.mark.skipif(not clocks.AVAILABLE, reason="only Linux has these clocks")
def test_a_cell_counts_only_once_it_has_run_for_a_while_whatever_its_thread_did_before():
    with ThreadPoolExecutor(1) as thread:
        thread.submit(work, 0.01).result()
        cell = thread.submit(lambda: CellThread(None, clocks.ThreadClock(), None, bool)).result()
        assert not cell.may_fight(time.monotonic())

        thread.submit(work, 0.01).result()
        assert cell.may_fight(time.monotonic())
