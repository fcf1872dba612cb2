"""The JupyterLab extension: badges, the sidebar and replay."""

import re

import pytest
from playwright.sync_api import expect

from browser.harness import MIG, TWO_GPUS

LOAD = "%load_ext gpucells"
# A file, because a request to the kernel would itself be a sign of life.
WATCH_SAMPLER = """
    import pathlib, threading, time
    def watch():
        while True:
            sampling = any(thread.name == "gpucells sampler" for thread in threading.enumerate())
            pathlib.Path("sampler.new").write_text(str(sampling))
            pathlib.Path("sampler.new").replace("sampler")
            time.sleep(0.05)
    threading.Thread(target=watch, daemon=True).start()
"""


def badge(notebook, index):
    return notebook.cell(index).locator(".gpucells-badge")


def expect_states(notebook, states):
    for index, state in states.items():
        expect(badge(notebook, index).locator(".gpucells-state")).to_have_text(state)


def sidebar(front_end):
    front_end.command("gpucells:show-sidebar")
    return front_end.page.locator("#gpucells-sidebar")


@pytest.mark.gpu
def test_run_all_on_two_gpus_then_cancel_save_and_nbval(lab):
    notebook = lab.open(
        f"{LOAD}\nimport gpucells, torch",
        """
        %%gputask left --device cuda:0
        a = torch.empty(64 << 20, dtype=torch.uint8, device=gpucells.device())
        meet(); gate(); print('left')
        """,
        "%%gputask right --device cuda:1\nmeet(); print('right')",
        "%%gputask later --after left\nprint('later')",
        "%%gputask endless\n# NBVAL_SKIP\ngate('never')",
        machine=TWO_GPUS,
    )
    notebook.run_all()
    expect_states(notebook, {1: "running", 2: "done", 3: "queued", 4: "running"})
    expect(badge(notebook, 1)).to_contain_text(re.compile(r"cuda:0 · \d+ s · 64 MiB"))
    expect(badge(notebook, 2)).to_contain_text("cuda:1")
    expect(badge(notebook, 3)).to_contain_text(re.compile("waiting for .*left"))
    expect(notebook.cell(1).locator(".gpucells-status")).to_be_hidden()
    devices = sidebar(lab).locator(".gpucells-device")
    expect(devices).to_contain_text([re.compile("cuda:0.*of 16 GiB.*left"), "cuda:1"])

    badge(notebook, 4).get_by_role("button", name="Cancel endless").click()
    expect_states(notebook, {4: "cancelled", 1: "running"})
    lab.gates.open()
    expect_states(notebook, {1: "done", 3: "done"})

    assert [notebook.output(index).stdout for index in (1, 2, 3)] == ["left\n", "right\n", "later\n"]
    notebook.until_shown(3, "later")
    notebook.check_with_nbval()
    assert "gpucells-" not in notebook.path.read_text()
    assert not [error for error in lab.errors if re.search(r"gpucells|\bcomm\b", error, re.I)]


@pytest.mark.gpu
def test_mig_slices_and_cancel_while_a_plain_cell_waits(lab):
    notebook = lab.open(LOAD, "%%gputask small\ngate(); x = 1", "x", machine=MIG)
    notebook.run_all()
    notebook.until_shown(2, "Waiting")
    side = sidebar(lab)
    expect(badge(notebook, 1)).to_contain_text("MIG 1g.5gb")
    expect(side.locator(".gpucells-slice")).to_contain_text(
        [re.compile("1g.5gb.*load unknown.*small"), "2g.10gb", "3g.20gb"]
    )
    expect(side).not_to_contain_text("unreachable")
    # Found and measured in one step, because every sample draws the pieces anew.
    widths = side.evaluate(
        "side => [...side.querySelectorAll('.gpucells-piece')].map(each => each.offsetWidth)"
    )
    assert [round(width / widths[0]) for width in widths] == [1, 2, 4]
    assert notebook.evaluate("panel.sessionContext.session.kernel.status") == "busy"

    badge(notebook, 1).get_by_role("button").click()

    expect_states(notebook, {1: "cancelled"})
    notebook.until_shown(2, "cancelled")


def test_output_and_badges_come_back_after_a_reload_while_a_plain_cell_waits(lab):
    notebook = lab.open(
        f"{LOAD}\nfrom IPython.display import clear_output",
        """
        %%gputask long
        print('gone'); clear_output(); print('before')
        shown = display('old', display_id=True)
        gate()
        print('after'); shown.update('new')
        gate('end'); x = 1
        """,
        "%%gputask short\ngate('away'); print('while away'); gate('ended')",
        "%%gputask doomed\ngate('never')",
        "x",
    )
    notebook.save()
    notebook.run_all()
    notebook.until_shown(1, "old")
    expect_states(notebook, {1: "running"})
    address = lab.page.url
    lab.page.goto("about:blank")
    lab.gates.open("ended")
    lab.gates.open("away")
    lab.until_reached("ended")
    lab.page.goto(address)
    notebook.until_connected()

    expect_states(notebook, {1: "running", 2: "done", 3: "running"})
    assert (notebook.output(1).stdout, notebook.output(2).text) == ("before\n", "while away\n")
    badge(notebook, 3).get_by_role("button").click()
    notebook.until_shown(3, "cancelled")
    lab.gates.open()
    lab.gates.open("end")
    expect_states(notebook, {1: "done"})
    lab.until(lambda: notebook.output(1).texts == ["'new'"], "the display to be updated")
    assert notebook.output(1).stdout == "before\nafter\n"

    # What the user clears and saves stays cleared.
    notebook.select(2)
    lab.command("notebook:clear-cell-output")
    notebook.save()
    notebook.reload()
    expect_states(notebook, {2: "done"})
    assert (notebook.output(1).stdout, notebook.output(2).text) == ("before\nafter\n", "")


def test_two_notebooks_keep_apart_through_a_restart(lab):
    first = lab.open(LOAD, "%%gputask one\ngate()")
    first.run_all()
    expect_states(first, {1: "running"})
    expect(first.cell(1).locator(".jp-Cell-outputWrapper")).to_be_hidden()  # it holds only the status line
    second = lab.open(LOAD, "%%gputask two\ngate()", name="second.ipynb")
    second.run_all()
    side = sidebar(lab)
    names = side.locator(".gpucells-name")
    expect(names).to_have_text(["two"])

    second.restart()
    expect(badge(second, 1)).to_have_count(0)
    expect(side).to_contain_text("Run %load_ext gpucells")
    second.run_all()
    expect_states(second, {1: "running"})
    lab.command("gpucells:cancel-all")
    expect_states(second, {1: "cancelled"})

    first.activate()
    expect(names).to_have_text(["one"])
    lab.gates.open()
    expect_states(first, {1: "done"})


def test_a_far_cell_is_made_a_task_found_from_the_sidebar_and_shown_as_text(lab):
    markup = "<img src=x><b>bold</b>"
    notebook = lab.open(LOAD, *["pass\n" * 12] * 40, f"raise ValueError({markup!r})")
    notebook.select(41)
    lab.command("gpucells:make-task")
    lab.command("gpucells:make-task")
    source = "panel.content.model.cells.get(41).sharedModel"
    assert notebook.evaluate(f"{source}.source").startswith("%%gputask\nraise")
    notebook.run(0)
    notebook.run(41)
    notebook.until_shown(41, markup)
    notebook.select(0)
    notebook.save()
    notebook.reload()

    row = sidebar(lab).locator(".gpucells-row")
    expect(row).to_contain_text(markup)
    row.click()
    expect(badge(notebook, 41)).to_be_in_viewport()
    expect(badge(notebook, 41)).to_contain_text(markup)
    expect(lab.page.locator(":is(.gpucells-row, .gpucells-badge) :is(img, b)")).to_have_count(0)

    lab.command("notebook:move-cell-up")
    expect_states(notebook, {40: "failed"})
    notebook.evaluate("panel.content.activeCell.model.sharedModel.setSource('1')")
    notebook.run(40)
    expect(lab.page.locator(".gpucells-badge")).to_have_count(0)


def test_sampling_lasts_only_while_the_page_has_something_to_show(lab):
    def until_sampling(wanted):
        flag = lab.server.notebooks / "sampler"
        lab.until(lambda: flag.exists() and flag.read_text() == str(wanted), f"sampling to be {wanted}")

    patient = "import gpucells.jupyter.lab.comm\ngpucells.jupyter.lab.comm.LEASE = 1000"
    notebook = lab.open(f"{patient}\n{LOAD}", WATCH_SAMPLER, "%%gputask\ngate()")
    notebook.run(0)
    notebook.run(1)
    expect(sidebar(lab)).to_contain_text("No tasks yet")
    until_sampling(True)
    lab.command("application:toggle-right-area")
    until_sampling(False)
    notebook.run(2)
    expect_states(notebook, {2: "running"})
    until_sampling(True)
    notebook.save()
    lab.page.goto("about:blank")
    until_sampling(False)


def test_a_kernel_of_another_version_is_reported_and_its_tasks_still_show(lab):
    other = "from gpucells.jupyter.lab import schema\nschema.VERSION = 99"
    notebook = lab.open(f"{other}\n{LOAD}", "%%gputask\ngate()")
    notebook.run_all()
    expect(sidebar(lab)).to_contain_text("this kernel version 99. Install the same gpucells")
    expect(notebook.cell(1).locator(".gpucells-status")).to_be_visible()


def test_notebook_7(notebook7):
    notebook = notebook7.open(LOAD, "%%gputask one\nprint('begun'); gate()")
    notebook.save()
    notebook.run_all()
    expect_states(notebook, {1: "running"})
    notebook.reload()
    notebook.until_shown(1, "begun")
    sidebar(notebook7).get_by_role("button", name="Cancel one").click()
    expect_states(notebook, {1: "cancelled"})
