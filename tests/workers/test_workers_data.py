"""What a worker changes reaches the notebook's own objects, and large data moves only when it must."""

import textwrap

import psutil
import pytest
from harness.workers import finish, task

pytestmark = pytest.mark.xdist_group("workers")

N = 1 << 19  # float32 values in a large tensor


@pytest.fixture
def kernel(worker_kernel):
    worker_kernel.run(f"import gpucells, os, numpy as np, pandas as pd, torch\nN = {N}")
    return worker_kernel


def succeed(kernel, body, options=""):
    cell = finish(kernel, body, options)
    assert not cell.error and not cell.stderr, cell.text
    return cell


def transfers(kernel, name):
    return kernel.look(f"[(t.name, t.nbytes, t.route) for t in gpucells.task({name!r}).transfers]")


# Each is a plain cell, a task, and what must then hold.
IN_PLACE = {
    "containers": (
        "import collections as c\ninner = [1]; d = {'a': inner, 'gone': 0}; s = {1}; q = c.deque([1], 2)\n"
        "n = c.Counter('a'); dd = c.defaultdict(list); b = bytearray(b'a'); held = [d, s, q, n, dd, b]",
        "d['a'].append(2); d['b'] = d['a']; del d['gone']; s.add(2); q.extend([2, 3]); n.update('aab')\n"
        "dd[1].append(inner); b.extend(b'c')",
        "d['a'] is d['b'] is inner is dd[1][0] and "
        "held[:3] == [{'a': [1, 2], 'b': [1, 2]}, {1, 2}, c.deque([2, 3])] and "
        "held[3:] == [{'a': 3, 'b': 1}, {1: [inner]}, b'ac']",
    ),
    "counts": (
        "import collections as c\nn = c.Counter('ab'); o = c.OrderedDict(a=1, b=2); held = [n, o]",
        "n['a'] += 1; o.move_to_end('a')",
        "held[0] == {'a': 2, 'b': 1} and list(held[1]) == ['b', 'a']",
    ),
    "new-alias-and-cycle": (
        "old = [1]",
        "new = {'old': old}; old.append(new); twin = new",
        "new['old'] is old and old[1] is new is twin",
    ),
    "attributes": (
        "class Box: pass\nclass Slim: __slots__ = ('a', 'b', 'c')\n"
        "box, slim = Box(), Slim(); box.a = box.b = slim.a = slim.b = 1; held = box, slim",
        "box.a = None; del box.b; box.c = slim; slim.a = 2; del slim.b; slim.c = box",
        "vars(held[0]) == {'a': None, 'c': slim} and held[1].a == 2 and slim.c is box "
        "and not hasattr(slim, 'b')",
    ),
    "last-attribute": (
        "class Box: pass\nbox = Box(); box.a = 1; held = [box]",
        "del box.a",
        "vars(held[0]) == {}",
    ),
    "sign-and-type": (
        "xs = [0.0, 1]; ys = [0.0]",
        "xs[1] = 1.0; ys[0] = -0.0",
        "repr((xs, ys)) == '([0.0, 1.0], [-0.0])'",
    ),
    "array-views": (
        "a = np.zeros((2, 3)); row, back, t = a[1], a[::-1, ::-1], torch.from_numpy(a)",
        "row += 1; t[0, 0] = 5; seen = back[1, 2]; column = a[:, 0]",
        "a.tolist() == [[5, 0, 0], [1, 1, 1]] and seen == 5 and np.shares_memory(column, a)",
    ),
    "array-shape": (
        "a = np.zeros(4); b = np.zeros(2); held = [a, b]",
        "import warnings\n"  # numpy 2.5 deprecates setting a shape
        "with warnings.catch_warnings(action='ignore'): a.shape = (2, 2)\nb.flags.writeable = False",
        "held[0] is a and a.shape == (2, 2) and not held[1].flags.writeable",
    ),
    "large-array": (
        "a = np.zeros(N); view = a[10:20]",
        "a[11] = 1; part = a[5:15]",
        "view[1] == 1 and a.sum() == 1 and np.shares_memory(part, a)",
    ),
    "odd-arrays": (
        "o = np.array([[1], None], object); r = np.zeros(2, 'i4,f4'); m = np.ma.array([1, 2])\n"
        "held = o, r, m",
        "o[0].append(2); o[1] = 'x'; r['f0'] = 3; m[0] = np.ma.masked; m[1] = 7",
        "[each.tolist() for each in held] == [[[1, 2], 'x'], [(3, 0), (3, 0)], [None, 7]]",
    ),
    "tensor-views": (
        "x = torch.zeros(N); tail = x[-2:]; s = torch.zeros(2, 3); column = s[:, 1]",
        "tail += 1; head = x[:2]; column.fill_(2); s.t_()",
        "x.sum() == 2 and head.data_ptr() == x.data_ptr() and s.tolist() == [[0, 0], [2, 2], [0, 0]]",
    ),
    "tensor-resized": (
        "x = torch.zeros(2); y = torch.zeros(N); held = [x, y]",
        "x.resize_(50).fill_(1); y.data = torch.ones(3, dtype=torch.int8)",
        "held[0].sum() == 50 and held[1].tolist() == [1, 1, 1] and y.dtype == torch.int8",
    ),
    "data-frame": (
        "df = pd.DataFrame({'u': [1, 2, 3], 's': list('abc'), 't': 0.5}); held = [df]",
        "df['w'] = df.u * 2; df.loc[0, 'u'] = 9; df.loc[1, 's'] = 'z'; del df['t']",
        "held[0] is df and df.to_dict('list') == {'u': [9, 2, 3], 's': ['a', 'z', 'c'], 'w': [2, 4, 6]}",
    ),
    "data-frame-copy-on-write": (
        "df = pd.DataFrame({'u': [1, 2]}); before = df['u']",
        "df.loc[0, 'u'] = 9",
        "df.u.tolist() == [9, 2] and before.tolist() == ([1, 2] if pd.__version__ >= '3' else [9, 2])",
    ),
    "data-frame-derived": (
        "df = pd.DataFrame({'u': [1, 2]})",
        "column = df['u']",
        "df.loc.__setitem__((0, 'u'), 9) or column.tolist() == ([1, 2] if pd.__version__ >= '3' else [9, 2])",
    ),
    "data-frames-derived-together": (
        "df = pd.DataFrame({'u': np.arange(N)}); s = pd.Series([1, 2])",
        "other = df.rename(columns=str.upper); s.iloc[0] = 5; t = s.rename('t')",
        "not (other.iloc.__setitem__((0, 0), 9), s.iloc.__setitem__(0, 6))[0] and (df.u[0], t[0]) == (0, 5)",
    ),
    "generators": (
        "import random\nmake = lambda: (random.Random(0), np.random.default_rng(0), torch.Generator())\n"
        "draw = lambda r, n, t: (r.random(), n.random(), torch.rand(1, generator=t).item())\n"
        "ours, twins = make(), make(); held = list(ours); draw(*twins)",
        "draw(*ours);",
        "draw(*held) == draw(*twins)",
    ),
    "model-surgery": (
        "model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)); first, norm = model",
        "model(torch.rand(4, 2)); model.append(torch.nn.Linear(2, 2)); model[2].weight = first.weight\n"
        "model.double().eval().requires_grad_(False);",
        "model[0] is first and model[2].weight is first.weight and norm.num_batches_tracked == 1 and "
        "not norm.training and first.bias.dtype == torch.float64 and not first.bias.requires_grad",
    ),
    "functions-and-classes-go": (
        "class Count:\n    made = 0\n    def __init__(self): Count.made += 1\n"
        "def outer():\n    n = 0\n    def up():\n        nonlocal n; n += 1; return n\n    return up\n"
        "up, total = outer(), 0\ndef add():\n    global total; total += 5",
        "one = Count(); up(); add(); Count.twice = lambda self: 2 * total",
        "type(one) is Count and (Count.made, up(), total, one.twice()) == (1, 2, 5, 10)",
    ),
    "functions-and-classes-come": (
        "import dataclasses, enum, typing\nclass Base:\n    def name(self): return 'base'",
        "@dataclasses.dataclass\nclass Child(Base):\n    n: int = 1\n"
        "    def name(self): return super().name() + tag\n"
        "class Colour(enum.Enum): RED = 1\nclass Pair(typing.NamedTuple): a: int\n"
        "tag, child, red, pair = '!', Child(), Colour.RED, Pair(1)",
        "(tag := '?') and child.name() == 'base?' and isinstance(child, Base) and red is Colour(1) and "
        "dataclasses.asdict(child) == {'n': 1} and type(pair) is Pair",
    ),
    "pickle-finds-classes-that-the-cell-does-not-name": (
        "import pickle\nclass Sent: pass\nclass Saved: pass\nsent, saved = Sent(), pickle.dumps(Saved())",
        "copy, loaded = pickle.loads(pickle.dumps(sent)), pickle.loads(saved)",
        "type(copy) is Sent and type(loaded) is Saved",
    ),
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_change_reaches_the_notebook(kernel, name):
    before, body, afterwards = IN_PLACE[name]
    kernel.run(before)
    succeed(kernel, body)
    kernel.run(f"assert {afterwards}")


@pytest.mark.parametrize("width", [4, 600], ids=["small", "large"])
def test_training_goes_on_across_workers_and_the_kernel(kernel, width):
    setup = f"""
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear({width}, {width}), torch.nn.Linear({width}, 1))
        opt = torch.optim.Adam(model.parameters()); schedule = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)
        weight, X = model[0].weight, torch.rand(8, {width})
    """
    step = "opt.zero_grad(); loss = model(X).square().mean(); loss.backward(); opt.step(); schedule.step()"
    report = "print(loss.item(), weight.sum(), weight.grad.sum(), opt.state[weight]['exp_avg'].sum())"
    kernel.run(textwrap.dedent(setup) + f"for _ in range(4): {step}")
    expected = kernel.run(report).stdout

    kernel.run(setup)
    for in_worker in (True, True, False, True):
        assert not (succeed(kernel, step) if in_worker else kernel.run(step)).stderr
    assert kernel.run(report).stdout == expected
    kernel.run("assert weight is model[0].weight is opt.param_groups[0]['params'][0]")


def test_object_that_cannot_be_changed_to_match_is_rebound_with_a_warning(kernel):
    kernel.run("ticks = enumerate(range(9))")
    assert "`ticks` changed in the worker" in finish(kernel, "next(ticks);").stderr
    assert kernel.look("next(ticks)") == (1, 1)


def test_object_that_cannot_be_changed_to_match_fails_the_task_if_another_variable_holds_it(kernel):
    kernel.run("ticks = enumerate(range(9)); held = [ticks]")
    assert "that `held` holds too" in finish(kernel, "next(ticks);").error


@pytest.mark.parametrize("size", ["2", "N"])
def test_gradients_through_a_graph_that_stayed_in_a_worker_raise(kernel, size):
    kernel.run(f"w = torch.ones({size}, requires_grad=True)")
    succeed(kernel, "y = w * 2")
    assert kernel.run("y").result == kernel.run("w * 2").result
    assert "its autograd graph has not" in kernel.fail("(y + w).sum().backward()").error
    assert "its autograd graph has not" in finish(kernel, "(y + w).sum().backward()").error
    succeed(kernel, "(y.detach() + w).sum().backward()")


def test_changes_before_a_failure_are_kept(kernel):
    kernel.run("log, x = [], torch.zeros(N)")
    assert finish(kernel, "log.append(1); x += 1; made = torch.ones(N); 1 / 0").error
    kernel.run("assert log == [1] and x.sum() == made.sum() == N")


# Data stays put


def test_large_result_stays_until_a_cell_reads_it(kernel):
    succeed(kernel, "x = torch.arange(N, dtype=torch.float32); view = x[2:]; made = x.data_ptr()", "make")
    succeed(kernel, "view += 1; seen = x.data_ptr()", "use")
    kernel.run("assert made == seen")
    assert kernel.look("tuple(x.shape), str(x.dtype)") == ((N,), "torch.float32")
    assert transfers(kernel, "make") == transfers(kernel, "use") == []

    kernel.run("assert type(x) is torch.Tensor and x[:4].tolist() == [0, 1, 3, 4]")
    kernel.run("view[0] = 7; assert x[2] == 7")
    assert transfers(kernel, "make") == [("x", 4 * N, "host")]


def test_thread_that_fetches_a_result_lists_the_copy(kernel):
    succeed(kernel, "x = torch.ones(N)")
    assert finish(kernel, "x.sum().item()", "read", backend="thread").result == f"{N}.0"
    assert transfers(kernel, "read") == [("x", 4 * N, "host")]


@pytest.mark.parametrize(
    "use",
    [
        "hidden().sum()",
        "np.asarray(hidden()).sum()",
        "torch.cat([hidden()]).sum()",
        "copy.deepcopy(hidden()).sum()",
        "pickle.loads(pickle.dumps(hidden())).sum()",
        "torch.nn.Parameter(hidden()).sum()",
        "torch.from_dlpack(hidden()).sum()",
        "torch.tensor(hidden()).sum()",
        "torch.as_tensor(hidden(), dtype=torch.float64).sum()",
        "torch.ones(1).new_tensor(hidden()).sum()",
        "torch.Tensor(hidden()).sum()",
    ],
)
def test_use_that_no_cell_shows_still_gets_the_values(kernel, use):
    kernel.run("import copy, pickle\nhidden = lambda: x")
    succeed(kernel, "x = torch.ones(N)")
    assert kernel.look(f"float({use})") == N


def test_parameter_that_arrives_late_keeps_its_gradient_and_hooks(kernel):
    succeed(
        kernel,
        "p = torch.nn.Parameter(torch.ones(N)); p.sum().backward()\n"
        "p.register_hook(lambda g: 2 * g); g = p.grad",
    )
    kernel.look("torch.as_tensor(p, dtype=torch.float64).sum().backward()")
    kernel.run("assert type(p) is torch.nn.Parameter and p.grad is g and type(g) is torch.Tensor")
    kernel.run("assert g.unique().tolist() == [3]")


@pytest.mark.parametrize("making", ["torch.zeros(N)", "np.zeros(N, 'f4')"])
def test_input_is_copied_once_and_its_change_once(kernel, making):
    kernel.run(f"x, small = {making}, torch.zeros(2)")
    succeed(kernel, "total = float(x.sum() + small.sum())", "first")
    succeed(kernel, "total = float(x.sum())", "second")
    succeed(kernel, "x += 1", "change")
    succeed(kernel, "total = float(x.sum())", "third")
    assert sorted(transfers(kernel, "first")) == [("small", 8, "host"), ("x", 4 * N, "host")]
    assert transfers(kernel, "second") == transfers(kernel, "third") == []
    assert transfers(kernel, "change") == [("x", 4 * N, "host")]
    kernel.run("assert total == x.sum() == N")


@pytest.mark.parametrize("made_in", ["kernel", "worker"])
@pytest.mark.parametrize(
    "change",
    [
        "x[5] = 1",
        "x.data[5] = 1",
        "x.numpy()[5] = 1",
        "%%gputask\nx.data[5] = 1",
        "%%gputask --backend process\nx.data[5] = 1",
        "del x\nx = torch.zeros(N); x.data[5] = 1",
    ],
)
def test_no_worker_reads_a_stale_copy(kernel, made_in, change):
    kernel.run("x = torch.zeros(N)" if made_in == "kernel" else task("x = torch.zeros(N)"))
    for expected in (0, 1):
        for name in "ab":  # in two workers, which then both have it
            kernel.run(task(f"meet()\n{name} = x.sum().item()"))
        kernel.run(f"assert a == b == {expected}")
        kernel.run(change)
    kernel.run("assert x.sum() == 1")


@pytest.mark.parametrize("where", ["kernel", "worker"])
@pytest.mark.parametrize(
    ("making", "change"),
    [
        ("np.zeros(N)", "x[12345] = 1"),
        ("torch.zeros(N)", "x.numpy()[12345] = 1"),
        ("torch.zeros(N)", "x.data[-1] = 1"),
        ("torch.eye(N, 2)[:, 0].contiguous()", "x.data[[0, 12345]] = x[[12345, 0]]"),
    ],
)
def test_change_that_no_claim_shows_is_not_lost(kernel, where, making, change):
    kernel.run(f"x = {making}")
    succeed(kernel, "x.sum()")
    if where == "kernel":
        kernel.look(f"exec({change!r})")
    else:
        finish(kernel, change, "--readonly x")
    place = N - 1 if "-1" in change else 12345
    assert kernel.look("int(x.argmax())") == place
    assert succeed(kernel, "int(x.argmax())").result == str(place)


@pytest.mark.parametrize("dropping", ["del x", "x = None", task("x = None"), task("del x"), "%reset -f"])
@pytest.mark.parametrize("made_in", ["kernel", "worker"])
def test_dropping_a_variable_frees_it_in_the_worker(kernel, made_in, dropping):
    size, making = 1 << 27, "x = torch.ones(1 << 25)"
    kernel.run(making if made_in == "kernel" else task(making))
    worker = psutil.Process(int(succeed(kernel, "x.sum(); print(os.getpid())").stdout))
    holding = worker.memory_info().rss
    kernel.run(dropping)
    kernel.until(lambda: worker.memory_info().rss < holding - size * 0.9, "the worker to free it", 20)
