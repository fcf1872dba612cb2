"""`%gpuwhy` lists all that is in a task's way, and ends with a line to paste only where that is safe."""

import re

import pytest

SETUP = """
import gpucells, random, torch
X, log, model = torch.ones(2), [], torch.nn.Linear(2, 1)
optimizer, numbers = torch.optim.SGD(model.parameters(), 0.1), iter(range(9))
"""
# Where it lies makes it a library, of which there is no description.
LIBRARY = """
import pathlib, sys
(folder := pathlib.Path("site-packages").resolve()).mkdir(exist_ok=True)
code = "def work(*given): return 1", "class WordTokenizer:", "    def __call__(self): pass"
(folder / "foreign.py").write_text("\\n".join(code))
sys.path.append(str(folder)), sys.path_importer_cache.clear()
import foreign
tok = foreign.WordTokenizer()
"""


def blocked(kernel, earlier, options, body):
    """What %gpuwhy says while the task waits, and after its end."""
    for name, source in earlier.items():
        kernel.run(f"%%gputask {name}\ngate()\n{source}")
    kernel.run(f"%%gputask late {options}\n{body}")
    kernel.until(lambda: kernel.look("gpucells.task('late').waiting_for"), "the wait", 20)
    during = kernel.run("%gpuwhy late").stdout
    kernel.gates.open()
    kernel.run("%gpuwait")
    return during, kernel.run("%gpuwhy late").stdout


def test_every_task_and_conflict_is_listed_at_once(kernel):
    kernel.run(f"{SETUP}\ntorch.manual_seed(0)")
    earlier = {
        "a": "y = 1",
        "b": "X.sum(); log.append(1)",
        "c": "X.sum(); torch.save(1, 'x.pt')",
        "d": "torch.rand(1)",
    }
    body = "z = y\nn = len(log)\nX.zero_()\ntorch.load('x.pt')\nr = torch.rand(1)"

    for text in blocked(kernel, earlier, "--retries {1 + 1} # note", body):
        lines = text.splitlines()
        for words in (
            ("line 2", "`y`", "'a'"),
            ("line 3", "`log`", "'b'"),
            ("line 4", "`X`", "'b'"),
            ("line 4", "`X`", "'c'"),
            ("line 5", "`x.pt`", "'c'"),
            ("line 6", "random numbers", "'d'"),
            ("--seed", "other ones than top to bottom"),
            ("still wait", "`y`", "`log`", "`X`", "`x.pt`"),
        ):
            assert any(all(word in line for word in words) for line in lines), (words, text)
        assert lines[-1].startswith("%%gputask late --retries {1 + 1} --seed ")


def test_the_pasted_line_lifts_the_wait(kernel):
    kernel.run(f"{SETUP}\nrandom.seed(0)")
    _, text = blocked(kernel, {"a": "random.random()"}, "--map i=[0] --collect r", "r = random.random()")
    assert "still wait" not in text

    kernel.run("%%gputask a\nmeet()\nrandom.random()")
    kernel.run(f"{text.splitlines()[-1]}\nr = random.random()\nmeet()")
    kernel.run("%gpuwait")


def test_a_task_that_never_waited_has_nothing_to_lift(kernel):
    kernel.run(f"{SETUP}\nrandom.seed(0)")
    kernel.run("%%gputask a\ngate('a')\nlog.append(random.random())")
    kernel.run("%%gputask late\ngate('late')\nn = len(log) + random.random()")
    kernel.until_reached("late")
    assert "At line 3: `log`, which task 'a' changes" in kernel.run("%gpuwhy late").stdout
    kernel.gates.open("a")
    kernel.outcome("a")
    kernel.gates.open("late")
    kernel.run("%gpuwait")
    text = kernel.run("%gpuwhy late").stdout
    assert "waited for nothing" in text and "'a'" not in text and "%%gputask" not in text


@pytest.mark.parametrize(
    ("body", "way"),
    [
        ("model(X).sum().backward()", "copy.deepcopy"),
        ("foreign.work(model)", "copy.deepcopy"),
        ("model(X)", "torch.no_grad()"),
        ("foreign.work(optimizer)", "one for each cell"),
        ("foreign.work(numbers)", "one for each cell"),
        ("next(numbers)", "one for each cell"),
        ("tok()", "one for each cell"),
    ],
)
def test_readonly_is_not_offered_for_what_is_known_to_change(kernel, body, way):
    kernel.run(SETUP + LIBRARY)
    for text in blocked(kernel, {"a": body}, "", body):
        assert "--readonly" not in text and way in text, text


def test_a_promise_that_only_the_user_can_make_is_not_pasted(kernel):
    kernel.run(SETUP + LIBRARY)
    for text in blocked(kernel, {"a": "foreign.work(X)"}, "", "X.sum()"):
        assert "if that call only reads `X`, add `--readonly X`" in text and "%%gputask" not in text


@pytest.mark.parametrize(
    ("options", "more", "is_offered"),
    [
        ("", "", True),
        ("--backend thread", "", False),
        ("", "next(squares)", False),
        ("", "held[0].locked()", False),
    ],
)
def test_a_worker_is_offered_only_if_the_task_can_go_there(kernel, options, more, is_offered):
    kernel.run(
        f"{SETUP}{LIBRARY}import threading\nsquares, held = (n * n for n in range(3)), [threading.Lock()]"
    )
    for text in blocked(kernel, {"a": "foreign.work()"}, options, f"foreign.work()\n{more}"):
        assert ("--backend process" in text) == is_offered, text
        assert bool(re.search(r"\n%%gputask late .*--backend process\n$", text)) == is_offered


def test_a_wait_for_room_is_lifted_too(kernel):
    kernel.run(SETUP)
    _, text = blocked(kernel, {"a --gpus 1": "pass"}, "", "pass")
    assert text.endswith("\n%%gputask late --gpus 0\n")

    kernel.run("%%gputask a --gpus 1\nmeet()")
    kernel.run(f"{text.splitlines()[-1]}\nmeet()")
    kernel.run("%gpuwait")


def test_a_long_queue_is_told_briefly(kernel):
    kernel.run(SETUP)
    for text in blocked(kernel, {f"t{at} --gpus 0": "log.append(1)" for at in range(40)}, "", "len(log)"):
        assert "only the nearest" in text and len(text.splitlines()) < 15, text
