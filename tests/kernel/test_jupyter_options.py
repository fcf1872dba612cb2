"""A line as people type or paste it means what a clean one does, or is refused with the cause."""

import pytest

from gpucells.jupyter.magics import options, words
from gpucells.model.errors import BadRequest


def parsed(line):
    return options.TASK.parse(words.tidy(line))


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("--timeout 10 min", "--timeout 600"),
        ("job --timeout 1.5 Hours --wait", "job --timeout 5400 --wait"),
        ("--timeout 1h 30 min", "--timeout 5400"),
        ("--timeout=1h30m", "--timeout 5400"),
        ("--timeout = 10 s", "--timeout 10"),
        ("--mem 2 GB --mem-limit 50 %", "--mem 2GB --mem-limit 50%"),
        ("job --after a b --wait", "job --after a,b --wait"),
        ("--after a, b , c ,d", "--after a,b,c,d"),
        ("--after ['a', 'b'] --collect (x, y)", "--after a,b --collect x,y"),
        ("--reads file:a file:b", "--reads file:a,file:b"),
        ("--wait job", "job --wait"),
        ("--priority High job", "job --priority high"),
        ("--map i=range(3) job", "job --map i=range(3)"),
        ("job # don't --wait, it's {slow}", "job"),
        ("job\u00a0--gpus\u202f0.5\t--wait\u200b", "job --gpus 0.5 --wait"),
        ("job \u2013after a \u2014wait", "job --after a --wait"),
        ("--reads \u201cfile:my data.csv\u201d", "--reads 'file:my data.csv'"),
    ],
)
def test_it_means_what_the_clean_line_does(typed, clean):
    assert parsed(typed) == parsed(clean)


@pytest.mark.parametrize(
    ("typed", "items"),
    [
        ("v=['1','2']", ["1", "2"]),
        ('v=["a b", "#", "--wait"]', ["a b", "#", "--wait"]),
        ("v=str.split('x')", ["x"]),
        ("v='a b'.split()", ["a", "b"]),
        ("v = [0.1, -abs(2)]", [0.1, -2]),
        ("v=[n for n in (1, 2) if n > 1] + [3]", [2, 3]),
        ("v=1, 2", [1, 2]),
        ("v={'a': 1}", ["a"]),
        (r"v=['it\'s']", ["it's"]),
        ('"v=[0.1, 0.01]"', [0.1, 0.01]),
        ("\"v=['1', '2']\"", ["1", "2"]),
        ('"v=["1", "2"]"', ["1", "2"]),
        ('v="[1, 2]"', [1, 2]),
        ("\u201cv=[\u20181\u2019,\u00a0\u20182\u2019]\u201d", ["1", "2"]),
        ("v=['\u201ca\u201d']", ["\u201ca\u201d"]),
    ],
)
@pytest.mark.parametrize("rest", ["", " --collect y # it's 'fine'"])
def test_the_items_of_a_map_are_python(typed, items, rest):
    given = parsed(f"--map {typed}{rest}")
    assert list(eval(given.map[0].expression)) == items
    assert (given.name, given.collect) == (None, ["y"] if rest else [])


def test_paths_and_counts_stay_whole():
    given = parsed(r"--after [3] --reads file:bob's.csv,file:C:\a#1\,'file:my data' # don't")
    assert (given.after, given.reads) == (["[3]"], ["file:bob's.csv", "file:C:\\a#1\\", "file:my data"])


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("--after a b", "`--after a,b`, or put the name first"),
        ("--timeout 10 mn", "'mn' after `--timeout 10`"),
        ("--timeout 1h 30", "'30' after `--timeout 1h`"),
        ("--retries 3 times", "'times' after `--retries 3`"),
        ("--cache false", "'false' after `--cache`"),
        ("--device cuda 1", "'1' after `--device cuda`"),
        ("--map lr=0.1 0.01", "'0.01' after `--map lr=0.1`"),
        ("--map m=small large", "'large' after `--map m=small`"),
        ("--map v='abc'", "v=list('abc')"),
        ("--map v= --wait", "not a Python expression"),
        ("job --reads file:my data", "Put the path in quotes"),
        ("my job", "one name"),
    ],
)
def test_what_is_ambiguous_is_refused(typed, said):
    with pytest.raises(BadRequest) as refusal:
        parsed(typed)
    assert said in str(refusal.value)


def test_a_comment_is_not_evaluated(kernel):
    kernel.run("import gpucells\nseen, n = [], 2")
    comment = "# don't {seen.append(1)} $nothing"
    kernel.run(f"%%gputask a{{n}} --map fold=['1','2'] --collect y {comment}\ny = fold")
    kernel.run(f"%%gputask\u00a0b --timeout {{n}} min {comment}\nz = 1")
    kernel.run(f"def wait(name):\n    %gpuwait a$n, $name {comment}\nwait('b')")
    assert kernel.look("y, seen, [task.name for task in gpucells.tasks()]") == (["1", "2"], [], ["a2", "b"])


def test_a_cell_without_code_does_nothing(kernel):
    kernel.run("y = 1")
    for body in ("", "\n", "\n\n   \n", "\n# y = 2; z = 3\n  # more"):
        assert kernel.run(f"%%gputask job --map v=nowhere --collect y --wait{body}").text == ""
    kernel.run("%%gputask --after job\nz = y + 1")
    assert kernel.look("y") == 1 and kernel.run("z").result == "2"


def test_help_is_printed_and_nothing_runs(kernel):
    for flag in ("--help", "-h"):
        for parser in options.BY_MAGIC.values():
            shown = kernel.run(f"{parser.prog} {flag}").stdout
            assert shown.startswith(f"usage: {parser.prog}") and all(each in shown for each in parser.flags)
    assert "did not run" in kernel.run("%%gputask job --timeout --help\nran = True").stdout
    assert not kernel.look("'ran' in globals()")
