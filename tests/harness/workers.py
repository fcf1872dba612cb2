"""Cells for tests of workers."""

import textwrap


def task(body, options="", backend="process"):
    return f"%%gputask {options} --backend {backend}\n{textwrap.dedent(body).strip()}"


def finish(kernel, body, options="", backend="process"):
    """Run a task to its end, however it ends, and return its cell."""
    cell = kernel.run(task(body, options, backend))
    kernel.submit("%gpuwait")
    return cell
