"""Cancel, and "Make Cell a GPU Task"."""

import time

from playwright.sync_api import expect

LOAD = "%load_ext gpucells"
STUBBORN = """
    %%gputask stubborn
    for catch in range(3):
        try:
            gate(f'catch{catch}')
        except KeyboardInterrupt:
            pass
"""


def press(page, point, count):
    """One click of a double click, so that a test can see the rows move between the two."""
    page.mouse.move(*point)
    page.mouse.down(click_count=count)
    page.mouse.up(click_count=count)


def centre(button):
    button.scroll_into_view_if_needed()
    box = button.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_a_double_click_cancels_one_task_and_one_that_caught_it_can_be_cancelled_again(lab):
    page = lab.page
    notebook = lab.open(LOAD, "%gpudash", *(f"%%gputask {name}\ngate()" for name in "abcd"), STUBBORN)
    lab.command("gpucells:show-sidebar")
    notebook.run_all()
    lab.until_reached("catch0")
    notebook.select(1)
    side, board = page.locator("#gpucells-sidebar"), page.locator(".gc-dash")
    states, names = side.locator(".gpucells-state"), side.locator(".gpucells-name")
    expect(states).to_have_text(["running"] * 5)

    def until_under(point, label):
        script = "([x, y]) => (each => each.ariaLabel ?? each.title)(document.elementFromPoint(x, y))"
        lab.until(lambda: page.evaluate(script, point) == label, f"{label!r} to move under the pointer")

    press(page, point := centre(side.get_by_role("button", name="Cancel a", exact=True)), 1)
    until_under(point, "Cancel b")
    press(page, point, 2)

    side.get_by_role("button", name="Cancel stubborn").click()
    lab.until_reached("catch1")
    expect(side).to_contain_text("if it caught the interrupt, cancel again")
    side.get_by_role("button", name="Cancel stubborn").click()
    lab.until_reached("catch2")
    expect(states).to_have_text(["running"] * 3 + ["stopping", "cancelled"])

    expect(board).to_contain_text("if it caught the interrupt, cancel again")
    page.clock.set_fixed_time(now := time.time())  # both clicks at one moment, however slow the machine
    press(page, point := centre(board.locator("button[title='Cancel b']")), 1)
    until_under(point, "Cancel c")
    press(page, point, 2)

    page.clock.set_fixed_time(now + 1)
    board.locator("button[title='Cancel stubborn']").click()
    expect(names).to_have_text(["c", "d", "stubborn", "b", "a"])
    expect(states).to_have_text(["running"] * 2 + ["cancelled"] * 3)


def test_making_a_task_loads_the_extension_now_and_under_run_all(lab):
    notebook = lab.open(f"# {LOAD}", "print('first')", "print('second')", "print('third')")

    def make_and_run(index):
        notebook.select(index)
        lab.command("gpucells:make-task")
        active = notebook.evaluate("panel.content.activeCellIndex")
        notebook.run(active)
        expect(notebook.cell(active).locator(".gpucells-state")).to_have_text("done")
        return notebook.output(active).text

    def sources():
        return notebook.evaluate("[...panel.model.cells].map(cell => cell.sharedModel.source)")

    first, second, third = (f"%%gputask\nprint('{word}')" for word in ("first", "second", "third"))
    assert make_and_run(2) == "second\n"
    assert sources()[1:4] == ["print('first')", LOAD, second]
    assert make_and_run(1) == "first\n"
    assert sources()[1:4] == [LOAD, first, second]

    # A cell that does more than load is not run, and is not made a task.
    notebook.evaluate(f"panel.model.cells.get(1).sharedModel.setSource('{LOAD}\\nran = 1')")
    notebook.select(1)
    lab.command("gpucells:make-task")
    notebook.restart()
    assert make_and_run(4) == "third\n"
    assert sources()[1:] == [f"{LOAD}\nran = 1", first, second, third]
    notebook.evaluate("""panel.model.cells.get(0).sharedModel.setSource("'ran' in dir()")""")
    notebook.run(0)
    notebook.until_shown(0, "False")
