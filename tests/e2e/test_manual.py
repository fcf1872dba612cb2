"""The manual's code runs, shows the output that the manual shows, and its links lead somewhere."""

import ast
import contextlib
import itertools
import re

import pytest
from harness import machines, manual
from harness.kernel import Kernel
from harness.manual import PAGES, ROOT, Block, blocks, blocks_for
from harness.manual_setups import setup
from harness.outputs import Cell
from IPython.core.inputtransformer2 import TransformerManager

from gpucells.jupyter.magics import options, specs
from gpucells.jupyter.magics.commands import GPUCells

MACHINES = {
    manual.CPU: machines.CPU,
    manual.GPU: machines.stand_in("4096,4096"),
    manual.MIG: machines.stand_in("3g.20gb"),
}
TUTORIAL = ROOT / "docs" / "tutorial.md"
RUNS = [
    pytest.param(page, place, id=f"{page.stem}-{machine.name}", marks=machines.marks(machine))
    for page in PAGES
    for place, machine in MACHINES.items()
    if page != TUTORIAL and blocks_for(page, place)
]
NOT_ALL_RUN = [page for page in PAGES if blocks_for(page, manual.NOT_RUN)]


def output(cell: Cell) -> str:
    return "\n".join([cell.stdout, cell.stderr, *filter(None, cell.texts), cell.error])


class Reader:
    """Runs a page's cells in order. Slow code is held at `gate()` until a cell waits or the section ends."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.cells: dict[int, Cell] = {}

    def follow(self, page: list[Block]) -> None:
        for _, section in itertools.groupby(page, lambda block: block.section):
            for block in section:
                self.kernel.until(self.is_settled, "the last task to end, wait or reach the gate")
                self.run(block)
            self.release(self.kernel.send("%gpuwait", store_history=False))
        samples = [(whose, sample) for block in page for whose, sample in block.shown]
        for block in page:
            if error := self.cells[block.line].error:
                is_meant = any(whose is block and manual.is_shown(s, error) for whose, s in samples)
                assert is_meant, f"line {block.line} failed:\n{self.cells[block.line].traceback or error}"

    def is_settled(self) -> bool:
        if not self.cells or self.kernel.gates.reached():
            return True
        return self.kernel.look("all(t.ended_at or t.waiting_for for t in __import__('gpucells').tasks())")

    def run(self, block: Block) -> None:
        if block.source.startswith(("%gputasks", "%gpuwhy")):  # once the tasks have got that far
            for _, sample in block.shown:
                self.expect(block, sample, lambda: self.kernel.run(block.source, store_history=False))
        cell = self.cells[block.line] = self.kernel.send(block.source)
        for whose, sample in block.shown:
            if not sample.startswith("Waiting for"):
                self.finish(cell)
            if whose is not block:
                self.release(self.kernel.send("%gpuwait", store_history=False))
            self.expect(whose, sample, lambda whose=whose: self.cells[whose.line])
        self.finish(cell)
        if block.source.startswith("%config"):  # which reports a bad setting, but does not raise
            assert not output(cell).strip(), f"line {block.line}"

    def finish(self, cell: Cell) -> None:
        self.kernel.until(lambda: cell.answered or "Waiting for" in output(cell), repr(cell.source))
        if not cell.answered:
            self.release(cell)

    def release(self, cell: Cell) -> None:
        self.kernel.gates.open()
        self.kernel.wait(cell, seconds=150)  # a worker may have to import Lightning
        self.kernel.gates.forget()

    def expect(self, block: Block, sample: str, cell) -> None:
        try:
            self.kernel.until(lambda: manual.is_shown(sample, output(cell())), "its output", seconds=30)
        except TimeoutError:
            message = f"For line {block.line}, the page has:\n{sample}\nThe cell shows:\n{output(cell())}"
            raise AssertionError(message) from None


@pytest.mark.slow
def test_the_tutorial_gives_the_output_that_it_shows():
    """In a new kernel, so that execution counts are the reader's."""
    page = blocks(TUTORIAL)
    for block in page:
        block.source = block.source.replace("time.sleep(0.5)", "gate()")
    with contextlib.closing(Kernel()) as kernel:
        kernel.run("from probe import gate", store_history=False)
        reader = Reader(kernel)
        reader.follow(page)

    offered = re.findall(r"^%%gputask.*", "\n".join(map(output, reader.cells.values())), re.M)
    assert len(offered) == 1
    assert any(block.source.startswith(offered[0] + "\n") for block in page)


@pytest.mark.slow
@pytest.mark.parametrize(("page", "place"), RUNS)
def test_a_pages_code_runs(kernels, tmp_path, page, place):
    with kernels.lend(MACHINES[place], fresh=page.stem == "libraries") as kernel:
        kernel.run(f"import os; os.chdir({str(tmp_path)!r})")
        (tmp_path / "audiolib.toml").write_text(manual.description(page))
        for cell in setup(page.stem, place):
            kernel.run(cell)
        Reader(kernel).follow(blocks_for(page, place))


@pytest.mark.parametrize("page", NOT_ALL_RUN, ids=lambda page: page.stem)
def test_code_that_cannot_run_here_compiles_and_its_options_parse(page):
    for block in blocks_for(page, manual.NOT_RUN):
        first, _, body = block.source.partition("\n")
        if is_task := first.startswith("%%gputask"):
            given = options.TASK.parse(first.removeprefix("%%gputask"))
            specs.build(given, count=1, cell="", exact_random=True, require_gpu=False)
        code = TransformerManager().transform_cell(body if is_task else block.source)
        compile(code, f"{page.name}:{block.line}", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in manual.links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in manual.anchors(target), link


def test_the_readme_lists_every_page():
    listed = {ROOT / link for link in manual.links(ROOT / "README.md")}
    assert listed >= set(PAGES[1:])


def test_the_reference_has_every_option_and_setting():
    rows = set(re.findall(r"^\| `([\w-]+)", (ROOT / "docs" / "reference.md").read_text(), re.M))
    assert {row for row in rows if row.startswith("--")} == set(options.TASK.flags) - {"--help"}
    assert rows >= set(GPUCells.class_own_traits(config=True))
