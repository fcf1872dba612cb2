"""`--scatter`: one notebook, the same results on no GPU, one or two. Values are checked on the host."""

import pytest
from harness.machines import CPU, marks, stand_in

MACHINES = {0: CPU, 1: stand_in(), 2: stand_in("4096,4096")}
DATA = """
import collections, gpucells, numpy as np, torch
X = torch.arange(20, dtype=torch.float32).view(5, 4)
A = np.arange(10).reshape(5, 2)
words = list("abcde")
model = torch.nn.Linear(4, 2)
"""
TRANSFERS = "sorted((t.name, t.nbytes, t.route, t.target) for t in gpucells.task('job').transfers)"


def on(*counts):
    return [pytest.param(n, id=f"{n}-gpus", marks=marks(MACHINES[n])) for n in counts]


two_gpus = pytest.mark.parametrize("gpus", on(2), indirect=True)


@pytest.fixture(params=on(0, 1, 2))
def gpus(request):
    return request.param


@pytest.fixture
def kernel(kernels, gpus):
    with kernels.lend(MACHINES[gpus]) as kernel:
        kernel.run(DATA)
        yield kernel


def scatter(kernel, options, body):
    cell = kernel.run(f"%%gputask job --scatter {options}\n{body}")
    assert kernel.outcome("job") == "done", kernel.until_failed(cell) + cell.traceback
    kernel.run("%gpuwait")
    return cell


def refusal(kernel, options, body):
    cell = kernel.run(f"%%gputask job --scatter {options}\nprint('ran')\n{body}")
    assert kernel.outcome("job") == "failed"
    error = kernel.until_failed(cell)
    assert cell.stdout == ""
    assert "fanout" not in cell.traceback
    return error


class TestSplitting:
    def test_tensors_arrays_and_lists_are_split_alike_and_joined(self, kernel, gpus):
        cell = scatter(
            kernel,
            "X,A,words --collect x,a,w,place,there",
            f"meet(parties={gpus or 1})\nprint(*words)\nassert len(X) == len(A) == len(words)\n"
            "x, a, w, place, there = X.cpu(), A * 2, [c.upper() for c in words], str(X.device), X.clone()",
        )

        assert kernel.look("x.equal(X), bool((a == A * 2).all()), w") == (True, True, list("ABCDE"))
        assert kernel.look("place") == ([f"cuda:{n}" for n in range(gpus)] or ["cpu"])
        assert kernel.look("str(there.device), tuple(there.shape)") == ("cuda:0" if gpus else "cpu", (5, 4))
        assert kernel.look("str(X.device), len(X), len(words)") == ("cpu", 5, 5)
        assert cell.stdout == ("a b c\nd e\n" if gpus == 2 else "a b c d e\n")
        assert (
            kernel.look(TRANSFERS)
            == [
                [],
                [("X", 80, "host", "cuda:0")],
                [("X", 32, "host", "cuda:1"), ("X", 48, "host", "cuda:0"), ("there", 32, "peer", "cuda:0")],
            ][gpus]
        )

    @two_gpus
    @pytest.mark.parametrize(("source", "moved"), [(0, (32, "peer", "cuda:1")), (1, (48, "peer", "cuda:0"))])
    def test_only_the_shard_that_is_elsewhere_moves_and_not_by_the_host(self, kernel, source, moved):
        kernel.run(f"G = X.cuda({source})\ncalls();")

        scatter(kernel, "G --collect x", "x = G.cpu()")

        assert kernel.look(TRANSFERS) == [("G", *moved)]
        assert kernel.look("x.equal(X), [c for c in calls() if c['kind'] == 'H2D']") == (True, [])

    @pytest.mark.parametrize("rows", [0, 1])
    def test_with_fewer_rows_than_gpus_it_runs_once(self, kernel, rows):
        kernel.run(f"X, words = X[:{rows}], words[:{rows}]")

        scatter(kernel, "X,words --collect x,n,words", "x, n = X.cpu(), len(words)")

        assert kernel.look("x.equal(X), n, len(words)") == (True, [rows], rows)

    def test_a_list_of_any_objects_is_split(self, kernel):
        kernel.run("class Doc:\n    def size(self): return 1\ndocs = [Doc() for _ in range(3)]")
        kernel.run("import io\nfiles = [io.StringIO(c) for c in 'abc']")

        scatter(kernel, "docs,files --collect y", "y = [f.read() * d.size() for d, f in zip(docs, files)]")

        assert kernel.look("y") == list("abc")

    def test_it_waits_for_the_task_that_makes_its_input(self, kernel):
        kernel.run("%%gputask\ngate()\nlate = torch.arange(3)")
        kernel.run("%%gputask --scatter late --collect y\ny = late.tolist()")

        kernel.gates.open()

        assert kernel.run("y").result == "[0, 1, 2]"

    @pytest.mark.parametrize(
        ("options", "body", "mentioned"),
        [
            ("X,short", "", ["`X` has 5", "`short` has 2"]),
            ("table", "", ["`table`", "dict", "lists"]),
            ("scalar", "", ["`scalar`", "no rows"]),
            ("nowhere", "", ["nowhere"]),
            ("X", "X.zero_()", ["`X`", "--collect"]),
            ("X", "first()", ["`X`", "argument"]),
        ],
    )
    @pytest.mark.parametrize("gpus", on(0, 2), indirect=True)
    def test_what_cannot_be_split_is_refused_before_anything_runs(self, kernel, options, body, mentioned):
        kernel.run("short, table, scalar = [1, 2], {'a': 1}, torch.tensor(1)\ndef first(): return X[0]")

        error = refusal(kernel, options, body)

        assert all(word in error for word in mentioned), error


class TestModules:
    def test_a_module_is_replicated_once_and_left_where_it_was(self, kernel, gpus):
        body = "with torch.no_grad():\n    y = model(X)\n"
        body += "w = [model.weight.cpu()]\nassert model.bias.device == X.device"

        scatter(kernel, "X --collect y,w", body)

        assert kernel.look("tuple(y.shape), all(v.equal(model.weight) for v in w)") == ((5, 2), True)
        assert kernel.look("str(model.weight.device)") == "cpu"
        assert [t[1] for t in kernel.look(TRANSFERS) if t[0] == "model"] == [40] * gpus
        scatter(kernel, "X --collect y,w", body)
        assert "model" not in [t[0] for t in kernel.look(TRANSFERS)]

    @pytest.mark.parametrize("body", ["model(X).sum().backward()", "train(model, X)", "opt.step()"])
    def test_training_is_refused(self, kernel, body):
        kernel.run("def train(m, x): m(x).sum().backward()\nopt = torch.optim.SGD(model.parameters(), 0.1)")

        error = refusal(kernel, "X", body)

        assert all(word in error for word in ["cannot train", "--gpus N", "DataParallel"])


class TestJoining:
    @pytest.mark.parametrize("rows", [4, 5])
    def test_the_shape_of_a_result_does_not_depend_on_the_gpus(self, kernel, rows):
        kernel.run(f"X, words = X[:{rows}], words[:{rows}]\nPair = collections.namedtuple('Pair', 'x w')")

        scatter(
            kernel,
            "X,words --collect pair,named,record,by_word,letters,each",
            "x = X.cpu()\npair, named, record = (x, x + 1), Pair(x, words), {'x': x, 'w': words}\n"
            "by_word, letters, each = {w: ord(w) for w in words}, tuple(words), tuple(x[:, :1])",
        )

        assert kernel.look("len(pair), pair[0].equal(X), pair[1].equal(X + 1)") == (2, True, True)
        assert kernel.look("named.x.equal(X), named.w == words") == (True, True)
        assert kernel.look("record['x'].equal(X), record['w'] == words") == (True, True)
        assert kernel.look("by_word == {w: ord(w) for w in words}, letters == tuple(words)") == (True, True)
        assert kernel.look("torch.stack(each).equal(X[:, :1])")

    def test_one_value_for_each_shard_is_listed(self, kernel, gpus):
        scatter(kernel, "X --collect n,total", "n, total = len(X), X.cpu().sum()")

        assert kernel.look("sum(n), len(n), total.sum().item()") == (5, gpus or 1, 190)

    @two_gpus
    def test_tensors_inside_lists_come_to_the_notebooks_gpu(self, kernel):
        scatter(kernel, "X --collect rows", "rows = [{'row': row.clone()} for row in X]")

        assert kernel.look("{str(r['row'].device) for r in rows}") == {"cuda:0"}
        assert kernel.look("torch.stack([r['row'].cpu() for r in rows]).equal(X)")

    @two_gpus
    def test_shards_that_do_not_fit_together_are_named(self, kernel):
        cell = kernel.run("%%gputask job --scatter X --collect y\ny = X.cpu().T")

        kernel.until_failed(cell)

        assert "shards of `y`" in cell.traceback
        assert kernel.outcome("job") == "failed"
        assert kernel.look("[type(shard).__name__ for shard in y]") == ["Tensor"] * 2
        assert "fanout" not in cell.traceback

    @two_gpus
    def test_a_failing_shard_names_its_gpu_and_stops_the_other(self, kernel):
        cell = kernel.run("%%gputask job --scatter X\nmeet()\nassert X.device.index == 0\ngate()")

        kernel.until_failed(cell)

        assert "shard on cuda:1" in cell.traceback
        assert kernel.outcome("job") == "failed"
