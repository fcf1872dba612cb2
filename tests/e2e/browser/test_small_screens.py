"""Every view on a laptop, with long names, long reasons, a map and MIG slices."""

import re

import pytest
from playwright.sync_api import expect

from browser.harness import MIG

SWEEP = "resnet50_imagenet_cosine_warmup_seed"
CELLS = (
    "%load_ext gpucells\nimport gpucells, torch",
    f"""
    %%gputask {SWEEP}_1 --mig 2g.10gb --mem 8GiB
    weights = torch.empty(1200 << 20, dtype=torch.uint8, device='cuda')
    gate('first'); validation_accuracy = 1
    """,
    f"%%gputask {SWEEP}_2 --mig 2g.10gb --mem 8GiB\npass",
    "%%gputask learning_rates --map step=range(1200) --gpus 1\nif step == 3: gate('map')",
    "%%gputask report\nprint(validation_accuracy)",
    "%gputasks",
    "%gpudash",
)
# The texts that an element around them cuts off, or that are squeezed into a column of letters.
UNREADABLE = """root => {
    const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT), found = [];
    for (let text; (text = walker.nextNode()); ) {
        if (!text.data.trim() || text.parentElement.closest('style, svg, .gc-track, .gc-axis')) continue;
        const range = document.createRange();
        range.selectNode(text);
        const box = range.getBoundingClientRect();
        let bad = range.getClientRects().length > 1 + text.length / 6;
        for (let up = text.parentElement; box.width && root.contains(up); up = up.parentElement) {
            const style = getComputedStyle(up), edge = up.getBoundingClientRect();
            if (up === root || style.overflowX !== 'visible') bad ||= box.right > edge.right + 1;
            if (style.overflowY === 'hidden') bad ||= box.bottom > edge.bottom + 1;
        }
        if (bad) found.push(text.data);
    }
    return found;
}"""


def open_scene(lab):
    lab.page.set_viewport_size({"width": 1280, "height": 800})
    notebook = lab.open(*CELLS, machine=MIG)
    lab.command("gpucells:show-sidebar")
    for index in range(5):
        notebook.run(index)
    lab.until_reached("first")
    lab.until_reached("map")
    notebook.run(5)
    notebook.run(6)
    return notebook


@pytest.mark.gpu
def test_nothing_is_cut_off_and_slices_go_by_profile_and_index(lab):
    notebook, page = open_scene(lab), lab.page
    side, board = page.locator("#gpucells-sidebar"), page.locator(".gc-dash")
    expect(page.locator("#filebrowser")).to_be_visible()
    queued = re.compile(r"_seed_2.*MIG 2g\.10gb #1.*waiting for .*MIG 2g\.10gb #1")

    notebook.until_shown(5, "of 1,200 items")
    table = notebook.output(5).text
    assert queued.search(" ".join(table.split()))
    assert max(map(len, table.splitlines())) <= 72
    assert queued.search(notebook.output(2).displays[0]["text/plain"])
    for view in side, board, notebook.cell(2).locator(".gpucells-badge"):
        expect(view).to_contain_text(queued)
        expect(view).not_to_contain_text("MIG-")
    expect(side.locator(".gpucells-slice .gpucells-title .gpucells-label")).to_have_text(
        board.locator(".gc-slice b").all_text_contents()
    )
    expect(side).to_contain_text(re.compile(r"1\.2 GiB.*3 of 1,200"))
    nodes = board.locator(".gc-node text")
    expect(nodes).to_contain_text(["seed_1", "report"])

    for width in 1280, 800:
        if width == 800:
            lab.command("application:toggle-left-area")
            page.set_viewport_size({"width": width, "height": 800})
            page.wait_for_function("document.querySelector('.jp-Notebook').offsetWidth < 560")
        assert side.evaluate(UNREADABLE) == []
        for index in range(1, 5):
            notebook.select(index)
            badge = notebook.cell(index).locator(".gpucells-badge")
            expect(badge).to_be_visible()
            assert badge.evaluate(UNREADABLE) == []
        notebook.select(6)
        expect(board).to_be_visible()
        assert board.evaluate(UNREADABLE) == []
        assert (
            board.bounding_box()["width"]
            <= notebook.cell(6).locator(".jp-Editor").bounding_box()["width"] + 2
        )
