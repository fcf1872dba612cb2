"""The kernel's side of the JupyterLab extension, spoken to as a page speaks to it."""

import re
import uuid

import pytest
import zmq
from harness.kernel import Kernel
from harness.outputs import OutputArea
from nbformat import from_dict

from gpucells.headless.kernels import next_message
from gpucells.jupyter.lab.replay import MOST_PER_CELL
from gpucells.jupyter.lab.schema import VERSION

SAMPLING = "any(each.name == 'gpucells sampler' for each in __import__('threading').enumerate())"
RECORDING = "'send' in vars(get_ipython().kernel.session)"


class Extension:
    def __init__(self, kernel):
        self.kernel, self.client = kernel, kernel._client
        self.messages, self.runs = [], {}
        absorb = kernel.page.absorb
        kernel.page.absorb = lambda message: (absorb(message), self._hear(message))

    def _hear(self, message):
        self.messages.append(message)
        if message["msg_type"] == "comm_msg" and (data := message["content"]["data"]).get("type") == "state":
            self.runs |= {run["name"]: run for run in data["runs"]}

    def heard(self, kind):
        data = [message["content"]["data"] for message in self.messages if message["msg_type"] == "comm_msg"]
        return [each for each in data if each.get("type") == kind]

    def post(self, kind, content, subshell=None):
        message = self.client.session.msg(kind, content)
        message["header"] |= {"msg_id": f"gpucells-{uuid.uuid4()}", "subshell_id": subshell}
        self.client.shell_channel.send(message)

    def send(self, kind, subshell=None, **fields):
        data = {"version": VERSION, "page": "page", "type": kind} | fields
        self.post(
            "comm_open", {"comm_id": uuid.uuid4().hex, "target_name": "gpucells", "data": data}, subshell
        )

    def control(self, kind, **content):
        self.client.control_channel.send(self.client.session.msg(kind, content))
        assert zmq.select([self.client.control_channel.socket], [], [], 60)[0]
        return next_message(self.client.control_channel)["content"]

    def create_subshell(self):
        if "kernel subshells" not in self.control("kernel_info_request").get("supported_features", ()):
            pytest.skip("this ipykernel has no subshells")
        return self.control("create_subshell_request")["subshell_id"]

    def hello(self):
        """The replays, by cell."""
        self.messages.clear()
        self.send("hello")
        self.kernel.until(lambda: any(state["full"] for state in self.heard("state")), "a full state")
        return {replay["cell"]: replay for replay in self.heard("replay")}

    def replayed(self, cell_id):
        area = OutputArea()
        for kind, content in self.hello()[cell_id]["messages"]:
            area.clear(content["wait"]) if kind == "clear_output" else area.add(
                from_dict(content | {"output_type": kind})
            )
        return area

    def until_state(self, name, state):
        self.kernel.until(lambda: self.runs.get(name, {}).get("state") == state, f"{name} to be {state}")
        return self.runs[name]

    def markers(self):
        self.messages.clear()
        self.post("comm_info_request", {"target_name": "gpucells"})
        self.kernel.look("0")
        (reply,) = (each for each in self.messages if each["msg_type"] == "comm_info_reply")
        return list(reply["content"]["comms"])


@pytest.fixture
def extension(kernel):
    return Extension(kernel)


@pytest.fixture
def connected(extension):
    extension.hello()
    return extension


def test_a_runner_is_sent_no_comm():
    kernel = Kernel()
    try:
        extension = Extension(kernel)
        kernel.run("%load_ext gpucells", allow_stdin=False)
        kernel.run("%%gputask\nprint(1)", allow_stdin=False)
        assert not [each for each in extension.messages if each["msg_type"].startswith("comm")]
        assert not kernel.look(RECORDING)
        kernel.run("pass")
        assert len(extension.markers()) == 1
    finally:
        kernel.close()


def test_a_queued_run_names_who_holds_its_share_now(kernel, connected):
    for name in "abc":
        kernel.run(f"%%gputask {name} --gpus 1\ngate({name!r})")
    for holder in "ab":
        held = f"held by task '{holder}' (1)"
        kernel.until(lambda held=held: held in (connected.runs.get("c", {}).get("waitingFor") or ""), held)
        kernel.gates.open(holder)


def test_the_marker_outlasts_a_front_end_that_closes_it_but_not_unloading(kernel, connected):
    (marker,) = connected.markers()
    connected.post("comm_close", {"comm_id": marker, "data": {}})
    assert connected.markers() == [marker]
    kernel.run("%unload_ext gpucells")
    assert connected.markers() == []
    assert not kernel.look(RECORDING)


def test_nothing_is_recorded_or_sampled_if_no_page_answers(fresh_kernel):
    kernel, extension = fresh_kernel, Extension(fresh_kernel)
    kernel.run("import gpucells.jupyter.lab.comm as lab\nlab.GRACE = 0\n%reload_ext gpucells")
    kernel.run("%%gputask --wait\nprint(1)")
    assert (kernel.look(RECORDING), kernel.look(SAMPLING)) == (False, False)
    assert extension.heard("state") == []
    assert extension.hello() == {}


def test_only_changes_are_sent_and_a_cell_run_again_is_forgotten(kernel, connected):
    kernel.run("%%gputask a\ngate()", cell_id="one")
    assert connected.until_state("a", "running").items() >= {"cell": "one", "current": True}.items()
    kernel.gates.open()
    connected.until_state("a", "done")
    connected.messages.clear()
    kernel.until(lambda: connected.heard("state"), "another sample")
    assert connected.heard("state")[-1]["runs"] == []

    kernel.run("pass", cell_id="one")
    assert connected.hello() == {}
    assert not connected.runs["a"]["current"]


def test_cancel_over_a_subshell_reaches_a_waiting_kernel_and_leaves_it_busy(kernel, connected):
    subshell = connected.create_subshell()
    kernel.run("%%gputask a\ngate(); x = 1")
    waiting = kernel.send("x")
    kernel.until(lambda: "Waiting" in waiting.text, "the plain cell to wait")

    connected.send("cancel", subshell, run=connected.until_state("a", "running")["number"])

    assert "cancelled" in kernel.wait(waiting).error
    statuses = [each for each in connected.messages if each["msg_type"] == "status"]
    assert not [each for each in statuses if each["parent_header"]["msg_id"].startswith("gpucells-")]


class TestRunNow:
    def offer(self, extension, source):
        """The waiting cell, and what the page is told of it."""
        self.subshell = extension.create_subshell()
        extension.messages.clear()
        extension.send("watch", self.subshell)
        cell = extension.kernel.send(source, cell_id="plain")
        extension.kernel.until(lambda: any(each["waiting"] for each in extension.heard("state")), "an offer")
        (offer,) = extension.heard("state")[-1]["waiting"]
        return cell, offer

    def test_a_reader_sees_the_change_under_way_and_neither_cell_fails(self, kernel, connected):
        kernel.run("seen, x = [], 'old'")
        kernel.run("%%gputask a\ngate(); seen.append(1); meet(); gate('end'); x = 'new'")
        cell, offer = self.offer(connected, "meet(); list(seen), x")
        assert offer["risks"] == [
            "`x` may be old or missing, since task 'a' has yet to set it",
            "this cell may see `seen` part-way through a change by task 'a'",
        ]

        connected.send("runNow", self.subshell, number=offer["number"])
        kernel.until(lambda: "did not wait for task 'a'" in cell.stderr, "the cell to go ahead")
        kernel.gates.open()

        assert (kernel.wait(cell).result, cell.error) == ("([1], 'old')", "")
        later = kernel.send("x")
        kernel.until(lambda: "Waiting" in later.text, "the next cell to wait as ever")
        kernel.gates.open("end")
        assert kernel.wait(later).result == "'new'"

    def test_a_task_whose_input_is_changed_ends_well_says_so_and_is_not_cached(self, kernel, connected):
        kernel.run("data = [1]")
        task = kernel.run("%%gputask a --cache\nfirst = data[0]; gate(); total = sum(data)")
        kernel.until_reached()
        cell, offer = self.offer(connected, "data.append(2)")
        assert offer["risks"] == [
            "this cell may change `data` while task 'a' uses it, which may change that task's result"
        ]

        connected.send("runNow", self.subshell, number=offer["number"])
        kernel.wait(cell)
        kernel.gates.open()
        kernel.run("%gpuwait")

        assert kernel.look("total") == 3
        assert "not stored, because a later cell was told to run now" in task.stderr
        why = kernel.run("%gpuwhy a").stdout
        assert "told to run now: that cell may change `data`" in " ".join(why.split())
        assert "--writes" not in why

    def test_a_late_click_does_nothing_to_the_next_cell(self, kernel, connected):
        kernel.run("%%gputask a\ngate(); x = 1")
        cell, late = self.offer(connected, "x")
        kernel.interrupt()
        kernel.wait(cell)
        kernel.until(lambda: not connected.heard("state")[-1]["waiting"], "the offer to go")
        cell, _ = self.offer(connected, "x")

        connected.send("runNow", self.subshell, number=late["number"])
        connected.send("nonsense", self.subshell)
        kernel.until(lambda: connected.heard("refused"), "the click to have been handled")
        kernel.gates.open()

        assert kernel.wait(cell).text == "1"


def test_without_the_extension_lines_are_dated_and_an_earlier_run_keeps_one(kernel):
    kernel.run("%%gputask a\ngate()", cell_id="one")
    again = kernel.run("%%gputask a\npass", cell_id="one")
    line = r"An earlier run of this cell .* a: running on CPU.* \(as of \d{4}-\d\d-\d\d \d\d:\d\d:\d\d.*\)"
    kernel.until(lambda: re.fullmatch(line, "\n".join(again.texts)), "only the earlier run's line")
    kernel.gates.open()
    kernel.until(lambda: not again.displays, "the line to go")


def test_a_request_does_not_divert_what_a_plain_cells_thread_prints(kernel, connected):
    cell = kernel.run("import _thread\n_thread.start_new_thread(lambda: (gate(), print('late')), ());")
    connected.hello()
    kernel.gates.open()
    kernel.until(lambda: cell.stdout == "late\n", "the thread's output")


@pytest.mark.parametrize("ending", ["leave", "silence"])
def test_sampling_ends_with_the_last_lease(fresh_kernel, ending):
    kernel, extension = fresh_kernel, Extension(fresh_kernel)
    kernel.run("import gpucells.jupyter.lab.comm as lab\nlab.LEASE = 1000")
    extension.hello()
    extension.send("watch", page="other")
    extension.send("leave")
    assert kernel.look(SAMPLING)
    kernel.run("lab.LEASE = 0")
    extension.send("leave" if ending == "leave" else "watch", page="other")
    kernel.until(lambda: not kernel.look(SAMPLING), "sampling to end")


@pytest.mark.parametrize("kind", ["hello", "watch"])
def test_a_lease_ends_with_the_subshell_that_asked_for_it(fresh_kernel, kind):
    kernel, extension = fresh_kernel, Extension(fresh_kernel)
    kernel.run("import gpucells.jupyter.lab.comm as lab\nlab.LEASE = 1000")
    subshell = extension.create_subshell()
    extension.send(kind, subshell)
    kernel.until(lambda: len(extension.heard("state")) > 1, "a second sample")
    extension.control("delete_subshell_request", subshell_id=subshell)
    kernel.until(lambda: not kernel.look(SAMPLING), "sampling to end")


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"version": 99}, f"version 99 and this kernel version {VERSION}"),
        ({"run": "a"}, "does not understand"),
    ],
)
def test_a_bad_request_is_refused_with_the_reason(kernel, extension, fields, said):
    extension.send("cancel", **fields)
    kernel.until(lambda: extension.heard("refused"), "a refusal")
    assert said in extension.heard("refused")[0]["message"]


def test_a_replay_has_clears_and_updates_applied(kernel, connected):
    cell = kernel.run(
        """
        %%gputask
        from IPython.display import clear_output
        import ipywidgets
        print('gone')
        clear_output(wait=True)
        print('kept')
        handle = display(1, display_id=True)
        with ipywidgets.Output():
            clear_output()
            print('in the widget')
        1 / 0
        """,
        cell_id="one",
    )
    kernel.until_failed(cell)
    kernel.submit("%gpuwait")
    kernel.run("handle.update(2)")
    replayed = connected.replayed("one")
    assert (replayed.stdout, replayed.texts, replayed.error) == ("kept\n", ["2"], cell.error)


def test_a_replay_keeps_the_latest_output_within_its_cap_and_says_so(kernel, connected):
    kernel.run("%%gputask --wait\nfor i in range(30): print(f'{i:>100000}', flush=True)", cell_id="one")
    replayed = connected.replayed("one")
    assert MOST_PER_CELL * 0.9 < len(replayed.stdout) <= MOST_PER_CELL
    assert replayed.stdout.endswith(" 29\n")
    assert "earlier output was lost" in replayed.stderr


def test_a_progress_bar_does_not_fill_the_replay(kernel, connected):
    source = r"""
        %%gputask --wait
        print('start', flush=True)
        for i in range(99): print(f'\r{i}', end='', flush=True)
    """
    kernel.run(source, cell_id="one")
    assert connected.replayed("one").stdout == "start\n\r98"


def test_finished_cells_make_room_before_running_ones(fresh_kernel):
    kernel, extension = fresh_kernel, Extension(fresh_kernel)
    kernel.run("import gpucells.jupyter.lab.replay as replay\nreplay.MOST_IN_ALL = 25_000")
    extension.hello()
    kernel.run("%%gputask\ngate()", cell_id="running")
    for cell_id in "abc":
        kernel.run("%%gputask --wait\nprint('x' * 10_000)", cell_id=cell_id)
    assert list(extension.hello()) == ["running", "b", "c"]


def test_a_replay_and_the_output_after_it_neither_overlap_nor_leave_a_gap(kernel, connected):
    # Not endless, or a client that is slower than the kernel would never catch up.
    cell = kernel.run("%%gputask a\nfor i in range(900):\n    display(i)\ngate()", cell_id="one")
    kernel.until(lambda: len(cell.texts) > 5, "some output")
    replayed = connected.replayed("one").texts
    kernel.gates.open()
    connected.until_state("a", "done")

    kinds = [each["content"].get("data", {}).get("type") for each in connected.messages]
    later = connected.messages[kinds.index("replay") :]
    texts = replayed + [
        each["content"]["data"]["text/plain"] for each in later if each["msg_type"] == "display_data"
    ]
    assert list(filter(str.isdigit, texts)) == list(map(str, range(900)))
