"""`%gpudash` in a real browser."""

import pytest
from playwright.sync_api import expect

from browser.harness import MIG, TWO_GPUS

SETUP = "%load_ext gpucells"
# A file, because a request to the kernel would itself be a sign of life.
WATCH_SAMPLER = """
    import pathlib, threading, time
    def watch():
        while True:
            sampling = any(thread.name == "gpucells sampler" for thread in threading.enumerate())
            pathlib.Path("sampling.new").write_text(str(sampling))
            pathlib.Path("sampling.new").replace("sampling")
            time.sleep(0.05)
    threading.Thread(target=watch, daemon=True).start()
"""


def row(board, name):
    return board.locator(".gc-task").filter(has=board.page.locator(f".gc-name[title='{name}']"))


def until_sampling(lab, wanted):
    flag = lab.server.notebooks / "sampling"
    lab.until(lambda: flag.exists() and flag.read_text() == str(wanted), f"sampling to be {wanted}")


@pytest.mark.gpu
def test_two_gpus_cancel_and_a_saved_notebook_that_passes_nbval(lab):
    notebook = lab.open(
        SETUP,
        "%gpudash",
        "import torch\nweights = torch.empty(64 << 20, dtype=torch.uint8, device='cuda:1')",
        "%%gputask train --device cuda:0\ngate()\nmodel = 1",
        "%%gputask score --device cuda:1\nprint(model)",
        "%%gputask endless\n# NBVAL_SKIP\ngate('never')",
        machine=TWO_GPUS,
    )
    notebook.run_all()
    lab.until_reached("never")
    notebook.select(1)
    board = notebook.cell(1).locator(".gc-dash")

    expect(board.locator(".gc-device .gc-title b")).to_have_text(["cuda:0", "cuda:1"])
    expect(board.locator(".gc-variable")).to_have_text(["weightscuda:164 MiB"])
    expect(row(board, "score")).to_contain_text("waiting for model, which task 'train' sets")
    expect(board.locator(".gc-edge text")).to_have_text(["model"])

    board.locator("button[title='Cancel endless']").click()
    expect(row(board, "endless")).to_contain_text("cancelled")
    expect(row(board, "train")).to_contain_text("running")

    lab.gates.open()
    expect(row(board, "score")).to_contain_text("done")
    expect(board.locator("button")).to_have_count(0)
    notebook.check_with_nbval()


@pytest.mark.gpu
def test_mig_slices_are_in_proportion_and_show_their_tasks(lab):
    cells = "%%gputask small\ngate()", "%%gputask large --mig 3g.20gb\ngate()"
    notebook = lab.open(SETUP, "%gpudash", *cells, machine=MIG)
    notebook.run_all()
    slices = notebook.cell(1).locator(".gc-slice:not(.gc-spare)")

    expect(slices.locator("b")).to_have_text(["1g.5gb #0", "2g.10gb #1", "3g.20gb #2"])
    expect(slices).to_contain_text(["small", "no tasks", "large"])
    widths = notebook.evaluate("[...document.querySelectorAll('.gc-slice')].map(each => each.offsetWidth)")
    assert [round(width / widths[0]) for width in widths[:3]] == [1, 2, 4]


def test_an_error_stays_text_in_both_themes(lab):
    message = r"<img src=x> costs $1 or $$2$$, \(x\) and $3"
    notebook = lab.open(SETUP, "%gpudash", f"%%gputask\ngate()\nraise ValueError({message!r})")
    notebook.run_all()
    board = notebook.cell(1).locator(".gc-dash")
    expect(board).to_contain_text("No GPU")
    expect(board).to_have_css("background-color", "rgb(255, 255, 255)")

    lab.gates.open()
    expect(board).to_contain_text(message)
    lab.theme("Dark")

    expect(board).to_have_css("background-color", "rgb(17, 17, 17)")
    expect(board).to_contain_text(message)
    expect(board.locator("img, mjx-container")).to_have_count(0)


def test_sampling_follows_the_view_through_clearing_leaving_and_coming_back(lab):
    hurry = "from gpucells.jupyter.dashboard import viewers\nviewers.ASK_EVERY, viewers.PATIENCE = 0, 2"
    notebook = lab.open(f"{SETUP}\n{hurry}", WATCH_SAMPLER, "%gpudash")
    notebook.run_all()
    board = lab.page.locator(".gc-dash")
    expect(board).to_contain_text("No tasks yet")
    until_sampling(lab, True)
    for count in (1, 0, 1):  # the probe moves again only once the page has answered
        expect(board.locator("> :nth-child(2) > *")).to_have_count(count)

    notebook.select(2)
    lab.command("notebook:clear-cell-output")
    until_sampling(lab, False)

    notebook.run(2)
    expect(board).to_contain_text("No tasks yet")
    until_sampling(lab, True)
    notebook.save()
    address = lab.page.url
    lab.page.goto("about:blank")
    until_sampling(lab, False)

    lab.page.goto(address)
    expect(board).to_contain_text("No tasks yet")
    until_sampling(lab, True)


def test_notebook_7_shows_it_and_cancels(notebook7):
    notebook = notebook7.open("%load_ext gpucells", "%gpudash", "%%gputask job\ngate()")
    notebook.run_all()
    board = notebook.cell(1).locator(".gc-dash")

    board.locator("button[title='Cancel job']").click()

    expect(row(board, "job")).to_contain_text("cancelled")
