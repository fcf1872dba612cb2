"""Progress bars that are widgets, as JupyterLab draws and saves them."""

import pytest
from playwright.sync_api import expect

WIDGET = "application/vnd.jupyter.widget-view+json"
SETUP = """
%load_ext gpucells
%config GPUCells.assume_safe = ["probe", "rich"]
from rich.progress import track
from tqdm.auto import tqdm
def work(name):
    for step in track(tqdm(range(2), desc=f"tqdm {name}"), description=f"rich {name}"):
        meet(str(step), parties=3)
        gate()
    print(name, "ends")
"""


def test_two_tasks_and_a_plain_cell_each_show_their_own_bars(lab):
    pytest.importorskip("rich")
    names = {1: "left", 2: "right", 3: "plain"}
    notebook = lab.open(SETUP, "%%gputask\nwork('left')", "%%gputask\nwork('right')", "work('plain')")
    notebook.run_all()
    for index, name in names.items():
        expect(notebook.cell(index).locator(".jp-OutputArea").first).to_contain_text(
            f"rich {name}", timeout=60_000
        )
    lab.gates.open()

    for index, name in names.items():
        notebook.until_shown(index, f"{name} ends")
        lab.until(lambda index=index: "gpucells" not in notebook.output(index).text, "the status line to go")
        assert sum(WIDGET in each for each in notebook.output(index).displays) == 2
        area = notebook.cell(index).locator(".jp-OutputArea").first
        expect(area.locator("pre", has_text="rich ")).to_contain_text([f"rich {name}"])
        expect(area.locator("pre", has_text="rich ")).to_have_count(1)
        expect(area.locator("pre", has_text="rich ")).to_contain_text("100%")
        expect(area).to_contain_text(f"tqdm {name}: 100%")
        assert notebook.output(index).stdout == f"{name} ends\n"
