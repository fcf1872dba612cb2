"""Why a cell cannot have, or did not get, the random numbers that it gets top to bottom."""

from gpucells.core.reasons import called


def overtaken(library: str, task: str, later: str) -> str:
    return (
        f"It could not be foreseen that {'this task' if task.startswith('[') else called(task)} uses the "
        f"random generator of `{library}`, so {later} went on without it and got other numbers than top to "
        "bottom. Add `--seed N` or `--wait` to this task, or take the code that draws out of "
        "GPUCells.assume_safe. Then run both cells again."
    )


def generator_bypassed(library: str) -> str:
    return (
        f"While this task ran, the notebook's random generator of `{library}` was used directly, by an older "
        "thread or by a library that holds the generator itself, so the numbers are not those of top to "
        "bottom. Start such threads in the cell that uses them, or run that code in a plain cell after "
        "`%gpuwait`."
    )


def drawn_in_an_older_thread(library: str, task: str) -> str:
    return (
        f"This thread draws from `{library}` while {called(task)} may too. It was started before that task, "
        "so whose numbers it should get cannot be told. Start it in the cell that uses it, use a "
        "ThreadPoolExecutor, or give it a generator of its own."
    )


def cannot_wait_to_draw(library: str, task: str, place: str) -> str:
    return (
        f"The numbers from `{library}` depend on {called(task)}, which has not ended, and a draw inside "
        f"{place} cannot wait for it. Add `--seed N` to either task, or call `gpucells.wait()` first."
    )


def state_cannot_travel(library: str) -> str:
    return (
        f"This task draws from `{library}`, whose seeded state cannot be sent to a worker. "
        "Add `--seed N`, or use `--backend thread`."
    )


def state_left_in_worker(library: str, task: str) -> str:
    return (
        f"The numbers from `{library}` go on from {called(task)}, and that state cannot leave its worker. "
        "Seed before drawing here, or give that task `--seed N` in place of seeding in it."
    )
