"""Tasks in both front ends, with no dashboard open."""

import pytest
from playwright.sync_api import expect

from browser.harness import MIG, TWO_GPUS


@pytest.mark.parametrize(("name", "machine", "devices"), [("lab", TWO_GPUS, 2), ("notebook7", MIG, 1)])
def test_overlapping_tasks_write_to_their_own_cells_and_the_saved_notebook_passes_nbval(
    request, name, machine, devices
):
    front_end = request.getfixturevalue(name)
    visited = []
    front_end.page.on("request", lambda sent: visited.append(sent.url))
    notebook = front_end.open(
        "%load_ext gpucells\nimport torch",
        "%%gputask left\nmeet(); gate(); print('late')",
        "%%gputask right\nmeet(); print('right')",
        "torch.cuda.device_count()",
        machine=machine,
    )
    notebook.run_all()
    notebook.until_shown(2, "right\n")
    notebook.until_shown(3, str(devices))
    front_end.gates.open()

    expect(notebook.cell(1).locator(".jp-OutputArea")).to_contain_text("late")
    assert [notebook.output(index).stdout for index in (1, 2, 3)] == ["late\n", "right\n", ""]
    assert notebook.output(3).result == str(devices)
    front_end.until(lambda: not any(notebook.output(i).displays for i in (1, 2)), "the status lines to go")
    notebook.check_with_nbval()

    notebook.reload()
    assert notebook.output(1).stdout == "late\n"
    assert [
        url for url in visited if url.startswith("http") and not url.startswith(front_end.server.url)
    ] == []
