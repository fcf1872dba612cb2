"""`%debug` and `%pdb on` after a task's failure, and `peek` at a running function's locals."""

import pytest
from harness.outputs import without_colour
from harness.tasks import failure, hold, needs_cupy, start

FUNCTIONS = """
    import gc, gpucells, torch, types, weakref
    refs = []
    def step(batch, config, *extra):
        hidden = torch.ones(3, 5, dtype=torch.float16)
        refs.append(weakref.ref(hidden))
        raise ValueError("boom")
    def train(rate):
        model, losses = torch.nn.Linear(2, 7), [0.5, 0.25]
        refs.append(weakref.ref(model.weight))
        step({"x": torch.zeros(4), "n": 9}, types.SimpleNamespace(rate=rate))
    def wrapped():
        try:
            train(2)
        except ValueError as error:
            reason = "outer"
            raise KeyError(reason) from error
"""
ALIVE = "[ref() is not None for ref in refs]"


def debug(kernel, *commands, source="%debug"):
    """All that the debugger prints."""
    cell = kernel.send(source)
    for command in (*commands, "quit"):
        kernel.answer(command)
    return without_colour(kernel.wait(cell).stdout)


def assert_shows(text, *parts):
    assert [part for part in parts if part not in text] == [], text


@pytest.fixture
def kernel(kernel):
    kernel.run(FUNCTIONS)
    return kernel


@pytest.mark.parametrize("options", ["", pytest.param("--backend process", marks=pytest.mark.slow)])
def test_debug_walks_the_failed_frames_without_their_tensors(kernel, options):
    failure(kernel, "job", options, "mine = 'the task'\nfor epoch in range(3, 5):\n    train(0.125)")
    assert options or kernel.look(ALIVE) == [False, False]
    kernel.run("mine = epoch = 'a later cell'")

    text = debug(
        kernel,
        *("p hidden", "args", "p config.rate * 8, batch['x'].shape", "longlist"),
        *("up", "p losses, model, model.bias.shape"),
        *("up", "p (mine, [epoch + n for n in (0, 1)])", "longlist"),
        *("down", "p 'down', rate"),
    )

    assert_shows(
        text,
        "'job' failed at line 4 (ValueError: boom)",
        '6     raise ValueError("boom")',
        "<Tensor shape=(3, 5) dtype=torch.float16 device=cpu>",
        "batch = {'x': <Tensor shape=(4,) dtype=torch.float32 device=cpu>, 'n': 9}",
        "(1.0, (4,))",
        "def step(",
        "([0.5, 0.25], <Linear that holds Parameter shape=",
        "(7,))",
        "('the task', [3, 4])",
        "mine = 'the task'",
        "('down', 0.125)",
    )
    assert ("It ran in a worker" in text) == bool(options)


def test_a_cell_that_raises_for_a_task_leads_to_that_task(kernel):
    kernel.run("def train(rate):\n    config = types.SimpleNamespace(rate=rate)\n    1 / 0")
    failure(kernel, "first", body="a = train(1)")
    failure(kernel, "second", body="b = train(2)")
    failure(kernel, "third", body="c = train(3)")
    look = "p 'rate', config.rate"

    assert "('rate', 3)" in debug(kernel, look)
    assert "TaskFailed" in kernel.fail("print(a)").error
    assert "('rate', 1)" in debug(kernel, look)
    assert "TaskFailed" in kernel.fail("%gpuwait second").error
    assert "('rate', 2)" in debug(kernel, look)
    kernel.fail("%%gputask --wait\ntrain(4)")
    assert "('rate', 4)" in debug(kernel, look)
    kernel.fail("step(None, None)")
    assert "tensor(15." in debug(kernel, "p hidden.sum()")


@pytest.mark.parametrize("options", ["--concurrency 1", "--keep-going"])
def test_a_maps_failed_item(kernel, options):
    failure(kernel, "job", f"--map i=range(4) {options}", "own = i * 10\nif i % 2: train(own)")

    text = debug(kernel, "p 'rate', config.rate", "up 2", "p 'item', i, own")

    assert_shows(text, "in item 1 (i=1)", "('rate', 10)", "('item', 1, 10)")
    assert not any(kernel.look(ALIVE))


def test_chained_errors(kernel):
    failure(kernel, "job", body="wrapped()")
    assert kernel.look(ALIVE) == [False, False]

    text = debug(kernel, "p reason * 2", "exceptions", "exceptions 0", "p hidden.shape, config.rate")

    assert "outerouter" in text
    if kernel.look("hasattr(get_ipython().InteractiveTB.debugger_cls, 'do_exceptions')"):
        assert_shows(text, "ValueError('boom')", "((3, 5), 2)")


def test_under_pdb_on_the_latest_failure_keeps_its_tensors(kernel):
    kernel.run("%pdb on")
    failure(kernel, "first", body="train(1)")
    assert "tensor(15." in debug(kernel, "p hidden.sum()", source="%gpuwait")
    assert kernel.look(ALIVE) == [True, True]

    assert "tensor(15." in debug(kernel, "p hidden.sum()", source="%%gputask --wait\ntrain(2)")
    assert kernel.look(ALIVE) == [False, False, True, True]

    failure(kernel, "third", "--map i=range(3) --keep-going --concurrency 1", "train(i)")
    assert kernel.look(ALIVE) == [False] * 4 + [True] * 2 + [False] * 4

    debug(kernel, source="1 / 0")
    kernel.run("%pdb off")
    assert not any(kernel.look(ALIVE))


def test_whatever_holds_a_tensor_is_described_and_none_of_its_code_runs(kernel):
    kernel.run("""
        import collections, numpy
        ran = []
        class Loud(torch.Tensor):
            shape = property(lambda self: ran.append("shape"))
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                ran.append(function)
        class Box:
            def __init__(self, content): self.content = content
            def __repr__(self): return ran.append("repr") or "a box"
            def __getattr__(self, name): return ran.append(name)
        def watched(**options):
            refs.append(weakref.ref((tensor := torch.ones(2, **options)).untyped_storage()))
            return tensor
        def work():
            loud, box, plain = watched().as_subclass(Loud), Box([(watched(),)]), Box(6)
            view, storage = watched().numpy()[1:], watched().untyped_storage()
            node, capsule = watched(requires_grad=True).sin().grad_fn, watched().__dlpack__()
            closure, steps = (lambda t: lambda: t)(watched()), (t for t in [watched()])
            long, queue = [0.5] * 200_000 + [watched()], collections.deque([watched()])
            objects = numpy.array([None]); objects[0] = [watched()]
            class Local: weight = watched()
            instance, error, array = Local(), KeyError(watched()), numpy.arange(4)
            ran.clear()
            1 / 0
    """)
    failure(kernel, "job", body="work()")

    assert kernel.look("ran") == []
    assert kernel.look(f"gc.collect() * [] + {ALIVE}") == [False] * 13
    assert_shows(
        debug(kernel, "p loud", "p box", "p plain, int(array.sum())", "p long"),
        "<Loud shape=(2,) dtype=torch.float32 device=cpu>",
        "<Box that holds Tensor shape=(2,)",
        "(a box, 6)",
        "<list of length 200001>",
    )


@needs_cupy
@pytest.mark.slow
def test_describing_arrays_on_a_gpu_neither_copies_nor_waits(stand_in_kernel):
    kernel = stand_in_kernel
    kernel.run("""
        import nogpu_cupy, cupy, torch
        def work():
            tensor, array = torch.empty(1 << 20, device="cuda"), cupy.empty((2, 3), "int8")
            calls()
            1 / 0
        before = torch.cuda.memory_allocated()
    """)
    failure(kernel, "job", body="work()")

    made = str(kernel.look("calls()"))
    assert "Memcpy" not in made and "DeviceSynchronize" not in made
    assert kernel.look("torch.cuda.memory_allocated() - before") < 1 << 20
    assert_shows(
        debug(kernel, "p tensor, array"),
        "<Tensor shape=(1048576,) dtype=torch.float32 device=cuda:0>",
        "<ndarray shape=(2, 3) dtype=int8 device=cuda:0>",
    )


def test_the_top_level_has_the_tensors_that_the_notebook_still_has(kernel):
    failure(kernel, "job", body="kept, dropped = torch.ones(6), torch.ones(8)\n1 / 0")
    kernel.run("dropped = None")

    assert_shows(debug(kernel, "p kept.sum()", "p dropped"), "tensor(6.)", "<Tensor shape=(8,)")


def test_debug_waits_only_if_it_has_nothing_to_open(kernel):
    hold(kernel, "other")
    start(kernel, "job", "gate('job')\n(lambda rate: 1 / 0)(7)")
    cell = kernel.send("%debug")
    kernel.until(lambda: "in case it fails" in cell.text, "%debug to wait")
    kernel.gates.open("job")
    kernel.answer("p rate * 111")
    kernel.answer("continue")

    assert "777" in kernel.wait(cell).stdout
    assert kernel.state("other") == "running"


def test_a_timeout_shows_where_the_task_was(kernel):
    failure(kernel, "job", "--timeout 0.2", "def spin(rate):\n    while True: pass\nspin(7)")

    assert "777" in debug(kernel, "p rate * 111")


def test_a_failure_without_frames_says_so(kernel):
    failure(kernel, "job", "--map i=range(1) --collect y", "if i: y = 1")

    assert "no frames" in kernel.run("%debug").stdout


@pytest.mark.parametrize("options", ["", pytest.param("--backend process", marks=pytest.mark.slow)])
def test_peek_finds_the_locals_of_running_functions(kernel, options):
    kernel.run("""
        losses, data = "stale", [1, 2, 3]
        def inner():
            losses, deepest = "the inner one", 5
            gate("inner")
        def fit(data):
            losses, big = [0.5], torch.ones(2)
            shared = lambda: losses
            first = weakref.ref(big)
            inner()
            losses.append(0.25)
            big = unbound = None
            freed = first() is None
            gate("outer")
            return losses, freed
    """)
    start(kernel, f"job {options}", "losses, freed = fit(data[:1])")
    kernel.until_reached("inner")

    peeks = "gpucells.peek('losses'), gpucells.peek('deepest', 'job'), gpucells.peek('data')"
    assert kernel.run(peeks).result == "([0.5], 5, [1, 2, 3])"
    assert kernel.look("gpucells.peek('big').tolist()") == [1, 1]
    assert "NameError" in kernel.fail("gpucells.peek('unbound')").error
    kernel.gates.open("inner")
    kernel.until_reached("outer")
    assert kernel.look("gpucells.peek('losses', 'job')") == [0.5, 0.25]
    kernel.gates.open("outer")

    assert kernel.run("losses, freed").result == "([0.5, 0.25], True)"


def test_peek_finds_the_locals_of_a_coroutine_that_is_suspended(kernel):
    kernel.run("""
        import asyncio
        async def fit():
            losses = [0.5]
            open("started", "w").close()
            await asyncio.sleep(600)
    """)
    start(kernel, "job", "await fit()")
    kernel.until((kernel.folder / "started").exists, "the task to start")

    assert kernel.look("gpucells.peek('losses')") == [0.5]
    kernel.run("%gpucancel job")


def test_peek_looks_into_a_maps_item_and_last_of_all_into_libraries(kernel):
    kernel.run("import heapq\ndef key(n):\n    twice = 2 * n\n    gate()\n    return n")
    start(kernel, "job --map i=[21]", "heapq.nsmallest(1, [i], key=key)")
    kernel.until_reached()

    assert kernel.look("gpucells.peek('twice'), gpucells.peek('iterable')") == (42, [21])
    assert kernel.run("iterable = 'mine'\ngpucells.peek('iterable')").result == "'mine'"
