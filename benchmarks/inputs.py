"""What judging a large input adds to a task, against an input of one item."""

import statistics
import time

from IPython.core.interactiveshell import InteractiveShell

INPUTS = {
    "one item": "[1]",
    "12-layer transformer": "nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, batch_first=True), 12)",
    "list of a million strings": "[str(i) for i in range(10**6)]",
    "dict of a million keys": "dict.fromkeys(map(str, range(10**6)))",
    "50,000 (tensor, label) pairs": "[(torch.ones(1), i) for i in range(50_000)]",
}


def milliseconds(shell: InteractiveShell) -> float:
    start = time.perf_counter()
    shell.run_cell("%%gputask --wait\nsame = operator.is_(data, None)").raise_error()
    return (time.perf_counter() - start) * 1000


def main() -> None:
    shell = InteractiveShell.instance()
    shell.run_cell("%load_ext gpucells\nimport operator, torch\nfrom torch import nn").raise_error()
    baseline = None
    for name, source in INPUTS.items():
        shell.run_cell(f"data = {source}").raise_error()
        first, *later = (milliseconds(shell) for _ in range(8))
        median = statistics.median(later)
        baseline = baseline or median
        print(f"{name:30} first {first:6.1f} ms, then {median:5.1f} ms ({median - baseline:+.1f})")


if __name__ == "__main__":
    main()
