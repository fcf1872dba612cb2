"""Starts named tasks and asks about them, for the tests of GPUs and their memory."""

import importlib.util

import pytest

MIB = 1 << 20
PARTS = ("task_bytes", "variable_bytes", "cache_bytes", "other_bytes")
VALUES = "import gpucells, torch\nx, two, three = (torch.tensor([v]).cuda() for v in (1, 2, 3))"
TOOLS = """
    import gpucells, os, torch
    def filled(value, mib=4):
        return torch.full((mib << 18,), value, dtype=torch.int32).cuda()
    def block(mib):
        return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
    def values(tensor):
        return tensor.cpu().unique().tolist()
"""
needs_cupy = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")


def start(kernel, options, body="pass"):
    return kernel.run(f"%%gputask {options}\n{body}")


def hold(kernel, name, options="", body="pass"):
    """A task that runs the body, then stays until the gate of its name is opened."""
    cell = start(kernel, f"{name} {options}", f"{body}\ngate({name!r})")
    kernel.until_reached(name)
    return cell


def finish(kernel, name, options="", body="pass"):
    cell = start(kernel, f"{name} {options}", body)
    assert kernel.outcome(name) == "done", cell.error


def failure(kernel, name, options="", body="pass"):
    cell = start(kernel, f"{name} {options}", body)
    assert kernel.outcome(name) == "failed"
    return kernel.until_failed(cell)


def refusal(kernel, options):
    error = kernel.fail(f"%%gputask {options}\nran = True").error
    assert error.startswith("UsageError")
    assert not kernel.look("'ran' in globals()")
    return error


def run_all(kernel, *sources):
    """Send the cells at once, so that the device is still busy when each starts. Gives the last result."""
    cells = [kernel.send(source) for source in sources]
    kernel.submit("%gpuwait")
    assert [cell.error for cell in cells if cell.error] == []
    return cells[-1].result


def why(kernel, name):
    return kernel.run(f"%gpuwhy {name}").text


def peak(kernel, name):
    return kernel.look(f"gpucells.task({name!r}).peak_bytes") / MIB


def transfers(kernel, name):
    return kernel.look(f"[(t.name, t.nbytes / {MIB}, t.route) for t in gpucells.task({name!r}).transfers]")


def now(kernel):
    return kernel.look("__import__('overview_probes').now()")


def until_split(kernel, position, tasks, variables):
    """Return the device, once it shows this many MiB. Its parts must add up in every sample."""
    seen = []

    def shown():
        seen.append(device := now(kernel)["devices"][position])
        if None in (parts := [device[part] for part in PARTS]):
            return False
        assert min(parts) >= 0
        assert sum(parts) == device["info"]["used_bytes"]
        return (parts[0] >> 20, parts[1] >> 20) == (tasks, variables)

    try:
        kernel.until(shown, f"{tasks} MiB in tasks and {variables} MiB in variables", 20)
    except TimeoutError as error:
        error.add_note(str(seen[-1]))
        raise
    return seen[-1]
