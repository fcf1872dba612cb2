"""A child that a task forks, as a loader does, has none of the task's CUDA state and none of our locks."""

import textwrap

import pytest
from harness.tasks import VALUES, needs_cupy, run_all

IN_A_CHILD = """
    import multiprocessing, threading
    from concurrent.futures import ThreadPoolExecutor
    def in_a_child(work):
        context = multiprocessing.get_context("fork")
        answers = context.Queue()  # which starts a thread in the child
        child = context.Process(target=lambda: answers.put(work()), daemon=True)
        child.start()
        try:
            return answers.get(timeout=30)
        finally:
            child.kill()
            child.join()
"""


@needs_cupy
def test_threads_of_the_child_make_no_cuda_call(stand_in_kernel):
    result = run_all(
        stand_in_kernel,
        VALUES + "\nimport nogpu_cupy, cupy",
        IN_A_CHILD,
        "%%gputask\nseen = in_a_child(lambda: ThreadPoolExecutor().submit(torch.ones(2).tolist).result())",
        "seen, [c['kernel'] for c in calls() if c['call'] == 'after fork']",
    )

    assert result == "([1.0, 1.0], [])"


def test_the_child_frees_no_event_of_another_thread_or_of_the_garbage(fresh_gpu_kernel):
    result = run_all(
        fresh_gpu_kernel,
        VALUES,
        IN_A_CHILD,
        """
        import gc, threading
        gc.disable()
        class Mine(threading.local): pass
        plain, mine = threading.local(), Mine()
        plain.event, mine.event, *garbage = (torch.cuda.current_stream().record_event() for _ in range(3))
        garbage.append(garbage)
        del garbage
        """,
        "%%gputask\nseen = in_a_child(lambda: gc.collect() >= 0)",
        "seen",
    )

    assert result == "True"


def test_locks_that_other_threads_held_are_free_in_the_child(gpu_kernel):
    (gpu_kernel.folder / "holding.py").write_text(
        textwrap.dedent("""
            import gpucells, os, signal, sys, threading
            from gpucells.jupyter import extension
            from gpucells.model.context import current_task

            def fork():
                buffer = sys.stdout._buffer_lock
                core, output = extension.session.runtime.core, current_task().output
                held, done = threading.Event(), threading.Event()
                def hold():
                    with core._tracing, core.lock, core.inventory._lock, output._lock, buffer:
                        held.set()
                        done.wait()
                threading.Thread(target=hold).start()
                held.wait()
                if child := os.fork.__wrapped__():  # past the wait for random numbers, which takes the lock
                    done.set()
                    return os.waitpid(child, 0)[1]
                signal.alarm(30)
                with sys.stdout._buffer_lock:
                    print(gpucells.tasks(), gpucells.devices())
                os._exit(0)
        """)
    )
    result = run_all(
        gpu_kernel,
        VALUES + "\nimport importlib; importlib.invalidate_caches()\nimport holding",
        "%%gputask --map i=[0] --collect status\nstatus = holding.fork()",
        "status",
    )

    assert result == "[0]"


@pytest.mark.parametrize("options", ["", "pin_memory=True", "pin_memory=True, persistent_workers=True"])
def test_two_tasks_get_their_batches(gpu_kernel, options):
    load = f"""
        %%gputask
        loader = DataLoader(range(6), 2, num_workers=2, timeout=60, multiprocessing_context="fork", {options})
        meet()
        {{}} = [batch.cuda(non_blocking=True).tolist() for _ in range(2) for batch in loader]
        del loader
    """
    result = run_all(
        gpu_kernel,
        VALUES + "\nfrom torch.utils.data import DataLoader",
        load.format("a"),
        load.format("b"),
        "a == b == [[0, 1], [2, 3], [4, 5]] * 2",
    )

    assert result == "True"


def test_two_tasks_never_fork_at_once(fresh_kernel):
    """The hook lingers, so that the other task's would begin meanwhile if it could."""
    result = run_all(
        fresh_kernel,
        IN_A_CHILD,
        """
        import os, time
        steps = []
        os.register_at_fork(
            before=lambda: steps.append("in") or time.sleep(0.2), after_in_parent=lambda: steps.append("out")
        )
        """,
        "%%gputask --map i=range(2)\nmeet()\nin_a_child(int);",
        "%gpuwait",
        "steps",
    )

    assert result == "['in', 'out', 'in', 'out']"
