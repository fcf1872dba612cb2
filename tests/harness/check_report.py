"""What gpu_check.py has found so far, as Markdown. It needs only the standard library."""

import itertools
import json
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

REHEARSAL = (
    "**No GPU ran.** This was a rehearsal on the stand-in driver and the CPU. It shows that the check "
    "works, and nothing about a GPU."
)


@dataclass
class Test:
    outcome: str = "not run"
    reason: str = ""
    seconds: float = 0


def read_tests(path: Path) -> dict[str, Test]:
    """From the lines that check_plugin.py writes. The last may be half written."""
    tests: dict[str, Test] = {}
    for line in path.read_text("utf-8").split("\n")[:-1]:
        name, outcome, reason, seconds = json.loads(line)
        test = tests.setdefault(name, Test())
        test.seconds += seconds
        if outcome and test.outcome != "failed":
            test.outcome, test.reason = outcome, reason
    return tests


@dataclass
class Result:
    """Of one part."""

    state: str = "not run"  # then "unfinished", and then "passed" or "failed"
    problem: str = ""  # what no single test accounts for
    seconds: float = 0
    tests: dict[str, Test] = field(default_factory=dict)
    output: str = ""

    @property
    def counts(self) -> Counter[str]:
        return Counter(test.outcome for test in self.tests.values())


@dataclass
class Report:
    path: Path
    rehearsal: bool
    parts: dict[str, Result]
    facts: dict[str, str] = field(default_factory=dict)
    problem: str = ""  # why the check could not start, or go on

    @property
    def verdict(self) -> str:
        states = {result.state for result in self.parts.values()}
        if self.problem or "failed" in states:
            return "FAILED"
        return "passed" if states == {"passed"} else "UNFINISHED"

    def summary(self) -> str:
        rows = [
            f"| {name} | {result.state} | {result.seconds:.0f} | {_notes(result)} |"
            for name, result in self.parts.items()
        ]
        return _paragraphs(
            f"# {'Rehearsal of the GPU check' if self.rehearsal else 'GPU check'}: {self.verdict}",
            REHEARSAL if self.rehearsal else "",
            self.problem,
            "\n".join(f"- {name}: {value}" for name, value in self.facts.items()),
            "\n".join(["| Part | Result | Seconds | Notes |", "|---|---|---|---|", *rows]),
        )

    def save(self) -> None:
        """Atomically, since the run may be killed at any moment."""
        details = [_details(name, result) for name, result in self.parts.items()]
        draft = self.path.with_name(f"{self.path.stem}.draft{self.path.suffix}")
        draft.write_text(_paragraphs(self.summary(), *details) + "\n", "utf-8")
        os.replace(draft, self.path)


def _notes(result: Result) -> str:
    counts = ", ".join(f"{count} {outcome}" for outcome, count in result.counts.most_common())
    return "; ".join(filter(None, [counts, result.problem]))


def _details(name: str, result: Result) -> str:
    lines = []
    for file, tests in itertools.groupby(result.tests.items(), lambda pair: pair[0].partition("::")[0]):
        lines.append(file)
        for test_id, test in tests:
            outcome = "FAILED" if test.outcome == "failed" else test.outcome
            lines.append(f"  {outcome:<10} {test.seconds:5.1f} s  {test_id.partition('::')[2] or file}")
            if test.reason:
                lines.append(f"      {test.reason}")
    text = _paragraphs("\n".join(lines), result.output.strip())
    return f"## {name}\n\n```text\n{text}\n```" if text else ""


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
