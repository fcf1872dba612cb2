"""`%gpudash`: its views as pure functions, then the magic in a real kernel."""

import contextlib
import itertools
import re
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from harness.machines import CPU, stand_in
from harness.outputs import Page

from gpucells.model.devices import DeviceInfo
from gpucells.model.overview import DeviceView, Need, Overview, Pause, RunView
from gpucells.model.snapshots import Holding, State, TaskInfo, Transfer
from gpucells.status import graph, history, memory, tasks, timeline, wording
from gpucells.status.report import report
from gpucells.status.style import STYLESHEET
from gpucells.status.text import NO_TASKS

GIB = 1 << 30
VIEW = "application/vnd.jupyter.widget-view+json"


def run(number, times=(0, 0, None), *, stream="stream 1", pauses=(), needs=(), **fields):
    submitted, started, ended = (None if each is None else 1000 + each for each in times)
    state = State.DONE if ended else State.RUNNING if started else State.QUEUED
    task = TaskInfo(
        f"t{number}",
        state,
        "cuda:0",
        "",
        None,
        None,
        None,
        1,
        False,
        submitted,
        started,
        ended,
        None,
        (),
        None,
    )
    return RunView(number, replace(task, **fields), None, stream, None, 0, pauses, needs)


def device(parts=(4 * GIB, 2 * GIB, GIB, GIB), reserved=0, label="cuda:0", **fields):
    info = DeviceInfo("A100", label, total_bytes=16 * GIB, used_bytes=8 * GIB, utilization=7, index=0)
    return DeviceView(replace(info, **fields), label, *parts, reserved)


def overview(*runs, devices=(), variables=(), at=10, omitted=0):
    return Overview(1000 + at, tuple(devices), runs, omitted, tuple(variables))


def markup(seen):
    listing = wording.listing(seen)
    rows = [tasks.row(each, seen.at) for each in listing.unfinished]
    panels = memory.devices(seen, history.extended({}, seen)), memory.variables(seen), tasks.header(seen)
    return "".join(
        [*panels, *rows, tasks.finished(listing, seen.at), timeline.timeline(seen), graph.graph(seen)]
    )


def tree(html):
    return ElementTree.fromstring(f"<root>{html}</root>")


def find(element, name):
    return [each for each in element.iter() if f"gc-{name}" in each.get("class", "").split()]


def words(element):
    return " ".join(" ".join(element.itertext()).split())


class TestMemory:
    def test_the_bar_is_in_proportion_and_the_legend_names_each_part(self):
        page = tree(markup(overview(devices=[device(reserved=2 * GIB)])))

        assert [(part.get("class"), part.get("style")) for part in find(page, "bar")[0]] == [
            ("gc-tasks", "width:25%"),
            ("gc-variables", "width:12.5%"),
            ("gc-cache", "width:6.2%"),
            ("gc-other", "width:6.2%"),
            ("gc-reserved", "width:12.5%"),
        ]
        assert (
            words(find(page, "legend")[0])
            == "tasks 4 GiB variables 2 GiB cache 1 GiB other 1 GiB reserved 2 GiB"
        )

    def test_used_memory_whose_holder_is_unknown_does_not_look_free(self):
        seen = overview(devices=[device((4 * GIB, None, None, None))])

        assert find(tree(markup(seen)), "unknown")[0].get("style") == "width:25%"
        assert f"[{'T' * 10}{'?' * 10}{'.' * 20}]" in report(seen)

    def test_unknown_figures_are_never_zero(self):
        blind = device([None] * 4, name=None, total_bytes=None, used_bytes=None, utilization=None)
        seen = overview(run(1), devices=[blind])

        for shown in words(tree(markup(seen))), report(seen):
            assert re.search(r"memory unknown.*tasks (\(T\) )?unknown", shown, re.S)
            assert "load unknown" in shown
            assert shown.count("0 B") == 1  # the reservations, which are always known

    def test_slices_have_their_share_of_the_width_their_tasks_and_their_reach(self):
        def piece(profile, size, label, **fields):
            return device(label=label, profile=profile, total_bytes=size * GIB, parent="GPU-1", **fields)

        devices = [
            device([None] * 4, label="GPU-1", partitioned=True, index=None, total_bytes=40 * GIB),
            piece("2g.10gb", 10, "cuda:0"),
            piece("1g.5gb", 5, "MIG-a", index=None, unusable="it is hidden", used_bytes=None),
            piece("3g.20gb", 20, "MIG-b", index=None),
        ]
        seen = overview(run(1), run(2, (0, 0, 1)), run(3, (0, 1, None), device="MIG-b"), devices=devices)
        slices = find(tree(markup(seen)), "slice")

        assert [int(re.search(r"\d+", each.get("style"))[0]) >> 10 for each in slices] == [10, 5, 20, 5]
        assert list(map(words, slices)) == [
            "2g.10gb cuda:0 8 GiB of 10 GiB t1",
            "1g.5gb use of 5 GiB unknown ⊘ unreachable",
            "3g.20gb 8 GiB of 20 GiB t3",
            "not in a slice 5 GiB",
        ]
        assert "unreachable: it is hidden" in report(seen)

    def test_history_is_bounded_and_a_steady_level_stops_changing(self):
        kept, charts = {}, []
        for tenth in range(3000):
            seen = overview(devices=[device(used_bytes=GIB if tenth < 100 else 8 * GIB)], at=tenth / 10)
            kept = history.extended(kept, seen)
            charts.append(history.chart(kept, seen.devices[0]))

        assert len(kept["cuda:0"]) == history.SECONDS + 1
        assert charts[200] != charts[300]
        assert len(set(charts[1000:])) == 1


class TestTimeline:
    def test_queueing_running_pausing_and_copying_are_told_apart(self):
        copy = Transfer("x", GIB, "peer", "cuda:1", "cuda:0", 1003)
        pauses = Pause(1000, 1002, "`x`"), Pause(1005, 1006, "`y`")
        page = tree(timeline.timeline(overview(run(1, (0, 2, None), pauses=pauses, transfers=(copy,)))))
        stream, queue = find(page, "track")

        assert find(stream, "run")[0].get("style") == "left:20%;width:80%"
        assert [each.attrib for each in find(stream, "wait")] == [
            {"style": "left:50%;width:10%", "title": "waiting for `y`", "class": "gc-span gc-wait"}
        ]
        assert find(stream, "copy")[0].get("style") == "left:30%"
        assert find(queue, "wait")[0].get("title") == "t1 queued for 2.0 s, waiting for `x`"

    def test_runs_share_a_row_only_on_one_stream_and_apart_in_time(self):
        runs = (
            run(1, (0, 0, 4)),
            run(2, (4, 4, 8)),
            run(3, (5, 5, 6)),
            run(4, (9, 9, None), stream="stream 2"),
        )

        rows = find(tree(timeline.timeline(overview(*runs))), "track")

        assert list(map(words, rows)) == ["✓ t1 ✓ t2", "✓ t3", "t4"]

    def test_it_starts_afresh_after_a_long_rest_and_stands_still_when_idle(self):
        runs = run(1, (0, 0, 4)), run(2, (900, 900, 904))

        assert [each.number for each in timeline.recent(overview(*runs, at=905))] == [2]
        assert markup(overview(*runs, at=905)) == markup(overview(*runs, at=999))


def test_the_graph_labels_its_edges_and_nothing_overlaps():
    needs = {3: {1: ("a", "b"), 2: ("c",)}, 4: {1: ("d",), 3: ("--after",), 0: ("omitted",)}}
    runs = [run(n, needs=tuple(itertools.starmap(Need, needs.get(n, {}).items()))) for n in (1, 2, 3, 4)]
    page = tree(graph.graph(overview(*runs)))
    labels = [edge.find("text") for edge in find(page, "edge")]
    boxes = [node.find("rect") for node in find(page, "node")]

    assert [label.text for label in labels] == ["a, b", "c", "d", "--after"]
    assert len({(each.get("x"), each.get("y")) for each in labels + boxes}) == 8
    first, second, third, fourth = (float(box.get("x")) for box in boxes)
    assert first == second < third < fourth


@pytest.mark.parametrize(
    "name", ["<img src=x onerror=f()>", '"><b a="', "&lt;'</svg>`<i>`", "\x1b[2J\u202e\n\ud800"]
)
def test_names_and_errors_stay_text(name):
    def scene(text):
        copy = Transfer(text, 1, text, text, text, 1003)
        said = dict.fromkeys(("name", "device", "waiting_for", "hint", "error", "stream"), text)
        runs = [
            run(n, (0, 2, end), pauses=(Pause(1000, 1004, text),), needs=needs, transfers=(copy,), **said)
            for n, end, needs in ((1, 5, ()), (2, None, (Need(1, (text,)),)))
        ]
        devices = [
            device(label=text, name=text, partitioned=True, index=None),
            device(label=text, profile=text, parent=text, uuid=text + "1"),
            device(label=text, name=text, unusable=text, index=None, uuid=text + "2"),
        ]
        return overview(*runs, devices=devices, variables=[Holding(text, text, 1, (text,))])

    def structure(html):
        return [
            (each.tag, sorted(each.attrib)) for each in tree(html).iter() if each.get("class") != "gc-code"
        ]

    assert structure(markup(scene(name))) == structure(markup(scene("harmless")))
    assert wording.plain(name) in [each.text for each in find(tree(markup(scene(name))), "name")]
    assert report(scene(name)).replace("\n", "").isprintable()


def test_the_stylesheet_knows_every_class():
    runs = run(1, (0, 2, 5)), run(2, (0, 5, None), needs=(Need(1, ("x",)),))
    page = tree(markup(overview(*runs, devices=[device()], variables=[Holding("x", "cuda:0", 1, ())])))

    used = {name for each in page.iter() for name in each.get("class", "").split()}

    assert used - set(re.findall(r"\.(gc-[\w-]+)", STYLESHEET)) == set()


def test_the_size_does_not_grow_with_the_number_of_tasks():
    done = [
        run(n, (0, n / 50, n / 50 + 1), needs=(Need(n - 1, ("x",)),), error="e" * 9999) for n in range(200)
    ]
    queued = [run(n, (5, None, None), needs=(Need(199, ("x",)),)) for n in range(200, 699)]
    seen = overview(*done, *queued, run(699, (5, 5, None)), omitted=10_000)

    assert wording.listing(seen).unfinished[0].number == 699
    assert 699 in [each.number for each in timeline.recent(seen)]
    assert "and 10,672 more" in markup(seen)
    assert len(markup(seen)) < 70_000
    assert len(report(seen).splitlines()) < 80


class WidgetPage(Page):
    """Also holds the widgets' models, as a front end does."""

    def __init__(self):
        super().__init__()
        self.models, self.updates, self.handled = {}, [], set()

    def absorb(self, message):
        super().absorb(message)
        kind, content = message["msg_type"], message["content"]
        if kind == "comm_open" and content["target_name"] == "jupyter.widget":
            self.models[content["comm_id"]] = content["data"]["state"]
        elif kind == "comm_msg" and content["comm_id"] in self.models:
            self.models[content["comm_id"]].update(content["data"]["state"])
            self.updates.append(content["data"]["state"])
        elif kind == "status" and content["execution_state"] == "idle":
            self.handled.add(message["parent_header"].get("msg_id"))
        elif kind == "comm_close":
            self.models.pop(content["comm_id"], None)


class Board:
    """The front end's side of the dashboards in one kernel."""

    def __init__(self, kernel):
        self.kernel = kernel
        self.page = kernel.page = WidgetPage()

    def open(self, **options):
        return self.kernel.run("%gpudash", **options).displays[0][VIEW]["model_id"]

    def until_shown(self, pattern):
        def shown():
            values = [model.get("value", "") for model in self.page.models.values()]
            return any(re.search(pattern, words(tree(value))) for value in values if "<style>" not in value)

        self.kernel.until(shown, f"the dashboard to show {pattern!r}")

    def tell(self, model, **data):
        client = self.kernel._client
        client.shell_channel.send(message := client.session.msg("comm_msg", {"comm_id": model, "data": data}))
        return message["msg_id"]

    def count_views(self, model, count):
        return self.tell(model, method="update", state={"_view_count": count})

    def button(self, name):
        def found():
            return [
                key for key, model in self.page.models.items() if model.get("tooltip") == f"Cancel {name}"
            ]

        self.kernel.until(found, f"a button for {name}")
        return found()[0]

    def click(self, button):
        self.tell(button, method="custom", content={"event": "click"})

    @property
    def sampling(self):
        return "gpucells sampler" in self.kernel.look("[t.name for t in __import__('threading').enumerate()]")

    def until_sampling(self, wanted):
        self.kernel.until(lambda: self.sampling == wanted, f"sampling to be {wanted}")

    @contextlib.contextmanager
    def impatient(self):
        self.kernel.run(
            "from gpucells.jupyter.dashboard import viewers as a\nusual = a.ASK_EVERY, a.PATIENCE"
        )
        self.kernel.run("a.ASK_EVERY = a.PATIENCE = 0")
        try:
            yield
        finally:
            self.kernel.run("a.ASK_EVERY, a.PATIENCE = usual")


@pytest.fixture
def board(kernel):
    return Board(kernel)


class TestMagic:
    @pytest.mark.gpu
    @pytest.mark.xdist_group("gpu")
    def test_it_leaves_cuda_alone_and_then_follows_the_memory(self, kernels):
        with kernels.lend(stand_in("4096,4096"), fresh=True) as kernel:
            board = Board(kernel)
            assert not kernel.look("'ipywidgets' in __import__('sys').modules")
            kernel.run("import torch")
            board.open()
            board.until_shown("of 4 GiB.*of 4 GiB")
            assert not kernel.look("torch.cuda.is_initialized()")

            kernel.run("kept = torch.empty(64 << 20, dtype=torch.uint8, device='cuda:1')")
            kernel.run(
                "%%gputask job --device cuda:1 --mem 128MiB\n"
                "x = torch.empty(32 << 20, dtype=torch.uint8, device='cuda')\ngate()"
            )

            board.until_shown("cuda:1 .* tasks 32 MiB variables 64 MiB .* reserved 96 MiB")
            board.until_shown("kept cuda:1 64 MiB")

    def test_cancel_stops_its_own_task_and_never_a_later_run_of_that_name(self, kernel, board):
        board.open()
        kernel.run("%%gputask job\ngate()", cell_id="job")
        kernel.run("%%gputask other\ngate()")
        button = board.button("job")

        board.click(button)
        assert kernel.outcome("job") == "cancelled"
        kernel.run("%%gputask job\ngate('again')", cell_id="job")
        kernel.until_reached("again")
        board.click(button)

        assert (kernel.state("job"), kernel.state("other")) == ("running", "running")
        board.until_shown("job ⊘ cancelled")

    def test_a_task_that_is_shown_as_done_has_no_status_line_left_to_save(self, kernels):
        with kernels.lend(CPU, fresh=True) as kernel:
            board = Board(kernel)
            # The lines' own thread would usually win the race.
            kernel.run("from gpucells.jupyter import status_lines\nstatus_lines._GATHER = 3600")
            board.open()
            cell = kernel.run("%%gputask job\ngate()")
            assert cell.displays

            kernel.gates.open()
            board.until_shown("job . done")

            assert not cell.displays

    def test_only_what_changes_is_sent(self, kernel, board):
        kernel.run("%%gputask early\nx = 1")
        kernel.run("%%gputask job\nx\ngate()")
        kernel.until_reached()
        board.open()
        board.page.updates.clear()

        kernel.until(lambda: len(board.page.updates) >= 4, "two rounds of updates")

        for update in board.page.updates:
            assert re.match("job ● running|Timeline", words(tree(update["value"])))

    def test_sampling_follows_the_views(self, board):
        root = board.open()
        board.count_views(root, 1)
        assert board.sampling

        board.count_views(root, 0)
        board.until_sampling(False)

        board.count_views(root, 1)
        board.until_sampling(True)

    def test_sampling_stops_when_the_page_no_longer_answers(self, board):
        with board.impatient():
            board.count_views(board.open(), 1)
            board.until_sampling(False)

    def test_it_stays_live_while_a_cell_keeps_the_answer_waiting(self, kernel, board):
        with board.impatient():
            kernel.run("%%gputask job\ngate('job')")
            kernel.send("%gpudash\ngate()")
            kernel.until_reached()
            board.page.updates.clear()

            kernel.until(lambda: sum("Timeline" in str(u) for u in board.page.updates) >= 4, "more updates")
            kernel.gates.open_all()

    def test_news_of_a_view_does_not_take_a_thread_s_output_from_its_cell(self, kernel, board):
        root = board.open()
        cell = kernel.run(
            "import threading\nthreading.Thread(target=lambda: (gate(), display('late'))).start()"
        )
        news = board.count_views(root, 1)
        kernel.until(lambda: news in board.page.handled, "it to be handled")

        kernel.gates.open()

        kernel.until(lambda: cell.texts == ["'late'"], "the thread's display")

    def test_a_runner_gets_the_same_text_and_no_sampling(self, kernel, board):
        headless = kernel.run("%gpudash", allow_stdin=False, store_history=False)
        board.until_sampling(False)
        kernel.run("%%gputask\ngate()")

        live = kernel.run("%gpudash")

        assert live.texts == headless.texts
        assert [set(bundle) for bundle in live.displays] == [{"text/plain", VIEW}]

    def test_a_cell_that_runs_again_replaces_its_own_and_old_ones_are_closed(self, board):
        first, other, second = board.open(cell_id="a"), board.open(cell_id="b"), board.open(cell_id="a")
        assert [each in board.page.models for each in (first, other, second)] == [False, True, True]

        for _ in range(3):
            board.open()

        assert [each in board.page.models for each in (other, second)] == [False, True]

    @pytest.mark.parametrize("how", ["%gpudash --close", "%unload_ext gpucells"])
    def test_closing_leaves_no_widget_and_no_thread(self, kernel, board, how):
        board.open()
        kernel.run("%%gputask job\ngate()")
        board.button("job")
        kernel.gates.open()
        board.until_shown("job ✓ done")

        kernel.run(how)

        assert board.page.models == {}
        board.until_sampling(False)

    def test_text_waits_for_nothing_and_says_that_there_is_no_gpu(self, kernel):
        kernel.run("%%gputask first\ngate()\nx = 1")
        kernel.run("%%gputask second\nx")
        kernel.until_reached()

        printed = kernel.run("%gpudash --text").stdout

        assert wording.NO_GPU in printed
        assert re.search(r"first +running +cpu", printed)
        assert "waiting for `x`, which task 'first' sets" in printed
        assert "first -> second  x" in printed

    def test_bad_uses_are_refused(self, kernel):
        assert "Did you mean --text?" in kernel.fail("%gpudash --txt").error
        assert "not allowed with" in kernel.fail("%gpudash --text --close").error
        assert "a task cannot open" in kernel.until_failed(kernel.submit("%%gputask\n%gpudash"))

    @pytest.mark.slow
    def test_a_terminal_gets_text(self, tmp_path):
        command = [sys.executable, "-m", "IPython", "--ext=gpucells", "-c", "%gpudash"]

        printed = subprocess.check_output(command, env=CPU.environment(tmp_path), cwd=tmp_path, text=True)

        assert wording.NO_GPU in printed
        assert NO_TASKS in printed
