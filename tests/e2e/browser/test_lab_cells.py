"""A cell never claims what is false, whatever happens to the kernel, the page or the cell."""

import re

import pytest
from playwright.sync_api import expect

LOAD = "%load_ext gpucells"
LOST = "had not finished when the kernel stopped or restarted."


def states(notebook, index):
    return notebook.cell(index).locator(".gpucells-badge .gpucells-state")


def until_text(front_end, notebook, index, text):
    try:
        front_end.until(lambda: notebook.output(index).text == text, f"cell {index} to show only {text!r}")
    except TimeoutError as error:
        error.add_note(f"It shows {notebook.output(index).text!r}")
        raise


@pytest.mark.parametrize(("name", "ending"), [("lab", "crash"), ("notebook7", "restart")])
def test_neither_the_file_nor_the_page_says_running_once_the_kernel_has_gone(request, name, ending):
    front_end = request.getfixturevalue(name)
    task = "%%gputask train\nprint('begun'); gate(); os._exit(1); x = 1"
    notebook = front_end.open(f"{LOAD}\nimport os", task, "x", "%gpudash")
    for index in (0, 3):
        notebook.run(index)
    board = notebook.cell(3).locator(".gc-dash")
    expect(board.get_by_text("No tasks yet")).to_be_visible()
    for index in (1, 2):
        notebook.run(index)
    notebook.until_shown(2, "Waiting")
    expect(board.get_by_text("Disconnected").filter(visible=True)).to_have_count(0)

    saved = notebook.save().read_text()
    assert '"begun\\n"' in saved
    assert not re.search("running on|Waiting", saved)
    assert "running on" in notebook.output(1).text

    # With no help from the extension or the kernel, once the time is up.
    board.evaluate("node => node.getAnimations({subtree: true}).forEach(each => each.finish())")
    expect(board.get_by_text("the kernel is not answering")).to_be_visible()

    front_end.gates.open() if ending == "crash" else notebook.restart()

    until_text(front_end, notebook, 1, f"begun\n\nTask 'train' {LOST}")
    until_text(front_end, notebook, 2, f"This cell {LOST}")
    expect(front_end.page.locator(".gpucells-cellview")).to_have_count(0)
    expect(board.get_by_text("Disconnected.", exact=True)).to_be_visible()
    expect(board.get_by_text("running").filter(visible=True)).to_have_count(0)
    assert notebook.save().read_text().count(LOST) == 2


def test_runs_of_a_cell_that_is_run_again_or_cut_or_told_not_to_wait(lab):
    notebook = lab.open(
        f"{LOAD}\nlosses = [0]",
        "%%gputask again\nlosses.append(1); gate('never'); losses.append(2)",
        "len(losses)",
        """
        %%gputask moved
        shown = display('old', display_id=True)
        for step in 'abc':
            gate(step); print(step, flush=True)
        shown.update('new')
        """,
    )
    notebook.run(0)
    notebook.run(1)
    lab.until_reached("never")

    notebook.run(2)
    offer = notebook.cell(2).locator(".gpucells-offer:visible")
    expect(offer).to_contain_text("may see losses part-way through a change by task 'again'")
    offer.get_by_role("button", name="Run now").click()
    notebook.until_answered(2)
    assert notebook.output(2).result == "2"
    expect(offer).to_have_count(0)

    cell = notebook.cell(1)
    notebook.run(1)
    expect(states(notebook, 1)).to_have_text([re.compile("queued|waiting"), "running"])
    cell.get_by_role("button", name="Cancel again").first.click()
    expect(states(notebook, 1)).to_have_text(["cancelled", "running"])
    expect(cell.locator(".gpucells-offer:visible")).to_contain_text("An earlier run of this cell")
    expect(cell.get_by_role("button", name="Replace")).to_have_count(0)
    notebook.run(1)
    cell.get_by_role("button", name="Replace").click()
    expect(states(notebook, 1)).to_have_text(["running"])
    expect(cell.locator(".gpucells-offer:visible")).to_have_count(0)

    notebook.run(3)
    notebook.until_shown(3, "old")
    for step, following, put_back in ("a", "b", "undo-cell-action"), ("b", "c", "paste-cell-below"):
        notebook.select(3)
        lab.command("notebook:cut-cell")
        lab.gates.open(step)
        lab.until_reached(following)
        lab.command(f"notebook:{put_back}")
        notebook.until_shown(3, f"{step}\n")
        expect(states(notebook, 3)).to_have_text(["running"])
    lab.command("notebook:duplicate-below")
    lab.until(lambda: "running" not in notebook.output(4).text, "the copy to lose its status line")
    notebook.select(3)
    lab.command("notebook:move-cell-up")
    lab.gates.open("c")
    until_text(lab, notebook, 2, "a\nb\nc\n\n'new'")


@pytest.mark.parametrize("name", ["lab", "notebook7"])
def test_a_reload_during_run_all_keeps_bars_the_waiting_cell_and_those_behind_it(request, name):
    front_end = request.getfixturevalue(name)
    notebook = front_end.open(
        f"{LOAD}\nfrom tqdm.auto import tqdm",
        "%%gputask train\nfor x in tqdm(range(2), desc='epochs', mininterval=0):\n    gate(str(x))",
        "x + 41",
        "%%gputask later\nprint('later'); gate()",
        "print('last')",
    )
    notebook.run_all()
    notebook.until_shown(2, "Waiting")
    notebook.save()
    notebook.reload()

    bar = notebook.cell(1).locator(".jp-OutputArea")
    expect(bar).to_contain_text(re.compile(r"epochs:\s+0%"))
    front_end.gates.open("0")
    expect(bar).to_contain_text(re.compile(r"epochs:\s+50%"))
    expect(notebook.cell(2).get_by_role("button", name="Run now")).to_be_visible()
    expect(notebook.cell(2).locator(".jp-InputPrompt")).to_have_text("[*]:")

    front_end.gates.open("1")
    until_text(front_end, notebook, 2, "42")
    expect(notebook.cell(2).locator(".jp-InputPrompt")).to_have_text("[3]:")
    until_text(front_end, notebook, 4, "last\n")
    front_end.gates.open()
    until_text(front_end, notebook, 3, "later\n")
    expect(bar).to_contain_text(re.compile(r"epochs:\s+100%"))
