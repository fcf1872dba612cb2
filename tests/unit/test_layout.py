"""Rules of the layout that the import linter cannot state."""

import re
from pathlib import Path

import gpucells

ROOT = Path(gpucells.__file__).parent


def test_only_the_core_takes_its_locks_or_tells_the_scheduler():
    private = re.compile(r"core\.(lock|_tracing|locked_and_traced|tell|watch)\b")
    users = {
        path.relative_to(ROOT).parts[0] for path in ROOT.rglob("*.py") if private.search(path.read_text())
    }

    assert users == {"core"}
