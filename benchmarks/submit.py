"""What submitting a cell adds to a round trip, when the cell reaches much code or a large model."""

import textwrap
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from benchmarks import project
from benchmarks.kernel import Kernel, kernel
from benchmarks.rows import Row, spread

_TARGET = 20  # ms, once seen
_SWEEP = 5
_PIPE = "os.mkfifo('pipe'); reading = os.open('pipe', os.O_RDWR)"


class Case(NamedTuple):
    """Each `$` stands for the number of the run, so that no two cells are the same."""

    reaches: str
    imports: str
    inputs: str
    cell: str


CASES = (
    Case(
        "a module of 2,000 lines",
        "from project import Config, train",
        "cfg_$ = Config(name='run $', lr=0.00$, seed=$)",
        "report_$ = train(cfg_$)",
    ),
    Case(
        "a 12-layer BERT",
        """
        from transformers import BertConfig, BertForSequenceClassification
        config = BertConfig(vocab_size=99, hidden_size=24, intermediate_size=48)
        batches = [{"input_ids": torch.randint(99, (2, 8)), "labels": torch.randint(2, (2,))}] * 2
        """,
        "model_$ = BertForSequenceClassification(config)",
        """
        torch.manual_seed($)
        optimizer = torch.optim.AdamW(model_$.parameters(), lr=0.00$)
        model_$.train()
        for batch in batches:
            loss = model_$(**batch).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        last_$ = loss.item()
        """,
    ),
    Case(
        "a `torch.nn.Transformer`",
        "batches = [(torch.randn(2, 8, 16), torch.randn(2, 8, 16))] * 2",
        "model_$ = torch.nn.Transformer(16, dim_feedforward=32, batch_first=True)",
        """
        torch.manual_seed($)
        optimizer = torch.optim.AdamW(model_$.parameters(), lr=0.00$)
        model_$.train()
        for source, target in batches:
            loss = torch.nn.functional.mse_loss(model_$(source, target), target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        last_$ = loss.item()
        """,
    ),
)


def _added(notebook: Kernel, case: Case, number: int) -> float:
    """In milliseconds. The task is held until the trip has ended, or its own work would count."""
    inputs, cell = (text.replace("$", str(number)) for text in (case.inputs, case.cell))
    notebook.run(inputs, "%%gputask held\nos.read(reading, 1)")
    trip = notebook.run(f"%%gputask --after held\n{textwrap.dedent(cell)}")
    (notebook.folder / "pipe").write_text("!")
    notebook.run("%gpuwait")
    return 1000 * (trip - median(notebook.run("x = 1") for _ in range(5)))


def rows(rounds: int) -> Iterator[Row | str]:
    for case in CASES:
        firsts, laters = [], []
        for _ in range(rounds):
            with kernel("%load_ext gpucells", "import os, torch", _PIPE) as notebook:
                (notebook.folder / "project.py").write_text(project.source(2000))
                notebook.run(case.imports, "%%gputask --wait\nx = torch.ones(1)")
                first, *later = (_added(notebook, case, number) for number in range(1, 2 + _SWEEP))
            firsts.append(first)
            laters.append(median(later))
        measure = f"Submitting one more cell that reaches {case.reaches}"
        yield Row(measure, "ms", laters, "Budget", [_TARGET] * rounds, 1)
        yield f"The first cell that reaches {case.reaches} takes {spread(firsts, ' ms')} to submit."
