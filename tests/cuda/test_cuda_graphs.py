"""CUDA graphs in tasks side by side. The stand-in replays copies, and advances generators as a GPU does."""

import textwrap
from importlib import metadata

import pytest
from harness.tasks import VALUES, finish, hold, run_all, start, why
from packaging.version import Version

pytestmark = pytest.mark.slow
TOOLS = VALUES + textwrap.dedent("""
    def captured(step):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        return graph
    def position():
        return torch.cuda.initial_seed(), torch.cuda.default_generators[0].get_offset()
    def note_stream(used):
        two.clone(), used.append(torch.cuda.current_stream().cuda_stream)
    def noise():
        return torch.rand(4, device="cuda")
""")


@pytest.fixture
def kernel(gpu_kernel):
    gpu_kernel.run(TOOLS)
    return gpu_kernel


def test_replays_overlap_each_with_its_own_random_numbers(kernel):
    kernel.run("""
        def sweep(seed, source, together):
            torch.manual_seed(seed)
            target = torch.zeros_like(source)
            graph = captured(lambda: (target.copy_(source), noise()))
            for _ in range(seed):
                together(seed)
                graph.replay()
            return target.item(), position()
        def in_step(seed):
            meet()
    """)
    kernel.run("in_turn = [sweep(3, two, str), sweep(3, three, str)], position()")
    cells = (
        f"%%gputask\n{name} = sweep(3, {source}, in_step)" for name, source in (("a", "two"), ("b", "three"))
    )

    assert run_all(kernel, *cells, "([a, b], position()) == in_turn, a[0], b[0]") == "(True, 2, 3)"
    assert kernel.look("a[1][1]") > 4, "the replays drew nothing"


def test_only_another_capture_waits_for_a_capture(kernel):
    block = "graph = torch.cuda.CUDAGraph()\nwith torch.cuda.stream(torch.cuda.Stream()):\n"
    block += "    graph.capture_begin()\n"
    start(
        kernel,
        "replaying",
        "y = two.clone()\ng = captured(lambda: y.copy_(three))\ngate('r')\ng.replay()\na = y.item()",
    )
    kernel.until_reached("r")
    start(kernel, "first", block + "    two.clone()\n    gate('capturing')\n    graph.capture_end()")
    kernel.until_reached("capturing")
    start(kernel, "second", block + "    two.clone()\n    graph.capture_end()")

    kernel.gates.open("r")
    assert kernel.outcome("replaying") == "done"
    finish(
        kernel,
        "eager",
        body="b = two.clone().item()\nwith torch.cuda.stream(torch.cuda.default_stream()): x.clone()",
    )
    kernel.until(lambda: "task 'first' to finish capturing" in why(kernel, "second"), "the reason")
    kernel.gates.open("capturing")
    assert kernel.outcome("first") == kernel.outcome("second") == "done"
    assert kernel.look("a, b") == (3, 2)


def test_a_capture_does_not_wait_for_what_other_tasks_have_queued(kernel):
    finish(
        kernel, "warm", body="captured(two.clone).replay()"
    )  # a kernel's first launch may wait for the device
    hold(kernel, "long", body="busy(2)\ndone = torch.cuda.current_stream().record_event()")
    finish(kernel, "short", body="captured(two.clone).replay()")
    kernel.gates.open("long")

    assert kernel.run("done.query()").result == "False"


def test_no_two_tasks_have_the_same_side_stream_or_capture_stream(kernel):
    kernel.run("""
        def streams():
            used = [torch.cuda.Stream().cuda_stream for _ in range(40)]
            captured(lambda: note_stream(used))
            meet()
            return set(used)
    """)
    cells = "%%gputask\na = streams()", "%%gputask\nb = streams()"

    assert run_all(kernel, *cells, "len(a), len(b), len(a | b)") == "(33, 33, 66)"


def test_a_graph_keeps_its_capture_stream_from_later_tasks(kernel):
    body = "used = []\n{} = captured(lambda: note_stream(used))\n"
    finish(kernel, "a", body=body.format("kept") + "a = used[-1]")
    finish(kernel, "b", body=body.format("other") + "b = used + [torch.cuda.Stream().cuda_stream]")

    assert kernel.look("a not in b")


@pytest.mark.parametrize(
    ("making", "replaying"),
    [
        ("graph = captured(step)", "graph.replay()"),
        ("replay = captured(step).replay", "replay()"),
        ("graphs = [captured(step)]", "graphs[0].replay()"),
    ],
    ids=["variable", "method", "item"],
)
def test_a_later_cell_replays_in_order_and_with_its_own_random_numbers(kernel, making, replaying):
    kernel.run("def step():\n    x.copy_(two), noise()\ntorch.manual_seed(7)\nnoise();\nonce = position()")
    start(kernel, "making", f"torch.manual_seed(1)\n{making}\ngate()")
    start(kernel, "changing", "gate('changing')\ntwo.copy_(three);")
    start(kernel, "replaying", f"torch.manual_seed(7)\n{replaying}\nin_task = position()")
    start(kernel, "reading", "seen = x.item()")
    kernel.gates.open()
    kernel.until(lambda: "CUDA graph" in why(kernel, "replaying"), "the reason")
    kernel.until_reached("changing")
    kernel.gates.open("changing")

    result = run_all(kernel, f"{replaying}\nseen, in_task == once, position() == (7, 2 * once[1])")
    assert result == "(3, True, True)"


@pytest.mark.parametrize(
    "freeing", ["del source", "%%gputask\nsource = None", "kept.clear()"], ids=["del", "task", "item"]
)
def test_what_a_graph_reads_is_not_freed_before_a_later_task_has_replayed_it(kernel, freeing):
    kernel.run("source = three.clone()\nkept = {'source': two.clone()}\nrounds = 1")
    block = "with torch.cuda.graph(graph):\n    x.copy_(source), y.copy_(kept['source'])"
    hold(kernel, "capturing", body=f"y, graph = x.clone(), torch.cuda.CUDAGraph()\n{block}")
    body = "gate('replaying')\njunk = [torch.tensor([99]).cuda() for _ in range(20)]\ngraph.replay()"
    start(kernel, "replaying", f"{body}\nseen = x.item(), y.item()")
    kernel.gates.open("capturing")
    kernel.until_reached("replaying")
    kernel.run("rounds, unrelated = 2, [3]")
    cell = kernel.send(freeing)
    kernel.until(lambda: "CUDA graph" in cell.text, "the reason")
    kernel.gates.open("replaying")

    assert run_all(kernel, "seen") == "(3, 2)"


def test_the_hint_for_an_earlier_cells_graph_is_to_replay_it_there(kernel):
    kernel.run("graph = captured(two.clone)")
    hold(kernel, "other")
    cell = kernel.send("%%gputask replaying\ngraph.replay()")
    kernel.until(lambda: "needs" in cell.text or "alone" in cell.text, "the reason")
    kernel.gates.open("other")
    kernel.wait(cell)

    assert "replay it in one cell" in why(kernel, "replaying")


def test_a_graph_keeps_the_streams_that_it_forks_onto(kernel):
    kernel.run("""
        def fork(used):
            branch, root = torch.cuda.Stream(), torch.cuda.current_stream()
            branch.wait_stream(root)
            with torch.cuda.stream(branch):
                note_stream(used)
            root.wait_stream(branch)
    """)
    finish(kernel, "a", body="used = []\ngraph = captured(lambda: fork(used))")
    dealt = "dealt = [torch.cuda.Stream().cuda_stream for _ in range(32)]"
    finish(kernel, "b", body=dealt)
    assert kernel.look("used[-1] not in dealt")

    kernel.run("del graph")
    finish(kernel, "c", body=dealt)
    assert kernel.look("used[-1] in dealt")


def test_a_graph_follows_the_notebooks_generator_after_unloading(kernel):
    kernel.run("torch.manual_seed(1)\nnoise();\nonce = position()")
    finish(kernel, "a", "--seed 5", "graph = captured(noise)")
    replay = "torch.manual_seed(1)\ngraph.replay()\nposition() == once"
    kernel.run("%unload_ext gpucells")
    try:
        assert kernel.run(replay).result == "True"
    finally:
        kernel.run("%load_ext gpucells")
    assert kernel.run(replay).result == "True"
    assert run_all(kernel, f"%%gputask\n{replay}") == "True"

    kernel.run("%reload_ext gpucells")
    kernel.run("graph.reset()\nwith torch.cuda.graph(graph):\n    noise()")
    assert kernel.run(replay).result == "True"


AMP = """
    def forward():
        with torch.autocast("cuda"):
            two.clone()
"""


def test_a_capture_takes_its_turn_at_autocast_before_it_begins(kernel):
    """The other task has recorded gradients, and so must keep its casts."""
    kernel.run(AMP)
    block = "torch.ones(2, requires_grad=True).clone()\n    gate('block')\n    torch.cuda.synchronize()"
    start(kernel, "training", f"with torch.autocast('cuda'):\n    {block}")
    kernel.until_reached("block")
    start(kernel, "capturing", "graph = captured(forward)")
    kernel.until(lambda: "autocast" in why(kernel, "capturing"), "the reason")
    kernel.gates.open("block")

    kernel.until(lambda: kernel.state("training") == kernel.state("capturing") == "done", "both", 20)


def test_a_synchronize_in_autocast_gives_way_to_a_capture_that_enters_it_unforeseen(kernel):
    kernel.run(AMP)
    start(kernel, "waiting", "with torch.autocast('cuda'):\n    gate('block')\n    torch.cuda.synchronize()")
    kernel.until_reached("block")
    start(kernel, "capturing", "with torch.cuda.graph(torch.cuda.CUDAGraph()):\n    forward(), forward()")
    kernel.until(lambda: "autocast" in why(kernel, "capturing"), "the reason")
    kernel.gates.open("block")

    kernel.until(lambda: kernel.state("waiting") == kernel.state("capturing") == "done", "both", 20)


def test_a_module_that_a_task_has_yet_to_graph_in_place_counts_as_graphed(kernel):
    kernel.run("model, X = torch.nn.Linear(4, 4).cuda(), torch.zeros(2, 4, device='cuda')")
    start(kernel, "making", "gate('making')\ntorch.cuda.make_graphed_callables(model, (X,));")
    start(kernel, "calling", "model(torch.zeros(2, 4, device='cuda'));")
    start(kernel, "unrelated", "two.clone();")

    kernel.until(lambda: "CUDA graph" in why(kernel, "unrelated"), "the reason")
    kernel.gates.open("making")
    assert kernel.outcome("calling") == kernel.outcome("unrelated") == "done"


def test_numbers_from_a_graphed_task_hold_up_no_other(kernel):
    start(
        kernel,
        "a",
        "y = two.clone()\ngraph = captured(lambda: y.copy_(three))\ngraph.replay()\ngate()\nn = y.item()",
    )
    start(kernel, "report", "print(n)")

    finish(kernel, "b", body="graph = captured(two.clone)\ngraph.replay()")


def test_tasks_that_share_a_pool_take_turns(kernel):
    kernel.run("pool = torch.cuda.graph_pool_handle()")
    hold(kernel, "other")
    start(kernel, "a", "with torch.cuda.graph(torch.cuda.CUDAGraph(), pool):\n    two.clone()")

    kernel.until(lambda: "pool or stream" in why(kernel, "a"), "the reason")
    kernel.gates.open("other")
    assert kernel.outcome("a") == "done"


def test_graphed_callables_train_side_by_side(kernel):
    kernel.run("""
        X = torch.zeros(2, 4, device="cuda")
        def fit(seed, together):
            torch.manual_seed(seed)
            model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()).cuda()
            model = torch.cuda.make_graphed_callables(model, (X.clone(),))
            for _ in range(3):
                together("here")
                model(X).sum().backward()
            return position()
    """)
    cells = "%%gputask\na = fit(1, meet)", "%%gputask\nb = fit(2, meet)"

    assert run_all(kernel, *cells, "[a, b] == [fit(1, str), fit(2, str)]") == "True"


@pytest.mark.skipif(Version(metadata.version("torch")) < Version("2.14"), reason="its graphs are shared")
def test_one_compiled_function_has_graphs_for_each_task(fresh_gpu_kernel):
    """Both hold an output while the other calls, and the outputs outlive the tasks."""
    result = run_all(
        fresh_gpu_kernel,
        TOOLS,
        """
        import gc
        copy = torch.compile(lambda x: (x.clone(), noise()), backend="cudagraphs")
        def fit(seed, source, together):
            torch.manual_seed(seed)
            for _ in range(4):
                out = copy(source)[0]
                together("called")
                assert out.item() == source.item()
                together("read")
            return out, position()
        expected = [fit(seed, x, str)[1] for seed in (1, 2)]
        """,
        "%%gputask\ncalls()\na = fit(1, two, meet)",
        "%%gputask\nb = fit(2, three, meet)",
        "%gpuwait",
        "%%gputask --wait\nlater = fit(3, x, str)",
        "gc.collect(), torch.cuda.empty_cache()\na[0].item(), b[0].item(), [a[1], b[1]] == expected",
    )

    assert result == "(2, 3, True)"
    count = "gc.collect(), sum(type(each) is torch.cuda.CUDAGraph for each in gc.get_objects())"
    before = fresh_gpu_kernel.look(count)[1]
    run_all(fresh_gpu_kernel, "del a, b, later", "%%gputask --wait\npass")
    assert fresh_gpu_kernel.look(count)[1] <= before - 3, "the pools outlived their outputs"
    if fresh_gpu_kernel.machine.pretend_gpus:
        launches = fresh_gpu_kernel.look("[c['stream'] for c in calls() if c['call'] == 'cudaGraphLaunch']")
        assert len(launches) >= 6 and len(set(launches)) > 1
    _plain_calls_wait_for_a_task_that_reads_an_output(fresh_gpu_kernel)


def _plain_calls_wait_for_a_task_that_reads_an_output(kernel):
    """Plain cells share one pool. This is part of the test above, since compiling takes long."""
    kernel.run("import sys, types\nsys.modules['hiding'] = hiding = types.ModuleType('hiding')")
    kernel.run("exec('def call(x): return copy(x)', vars(hiding))\nhiding.copy = copy")
    for call in ("copy", "hiding.call"):
        kernel.run("for _ in range(3):\n    out = copy(two)[0]\nbefore = out.item()")
        start(kernel, "reading", f"gate({call!r})\nseen = out.item()")
        cell = kernel.send(f"print('began')\nagain = {call}(three)[0]")
        kernel.until(lambda cell=cell: "would overwrite" in cell.text, "the reason")
        assert call != "copy" or not cell.stdout, "a call in sight is waited for at the start"
        kernel.gates.open(call)
        assert run_all(kernel, "seen == before") == "True"
