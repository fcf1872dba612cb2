"""Looking at what another thread is changing. The fault is a crash, hence the subprocess."""

import subprocess
import sys

import pytest

RACES = """
import faulthandler, sys, threading, time, torch
from gpucells.cuda.memory import graphs
from gpucells.execute import frames
from gpucells.tensors import buffers

faulthandler.enable()
sys.setswitchinterval(1e-5)
weight = torch.ones(4, requires_grad=True)

def race(work, look, times):
    done = threading.Event()
    def repeat():
        while not done.is_set():
            work()
    (thread := threading.Thread(target=repeat, daemon=True)).start()
    while times:
        times -= bool(look(thread))
    done.set()
    thread.join()
    print(work.__name__, flush=True)

def storage():
    weight.data = torch.ones(4)

race(storage, lambda _: buffers.memory_of(weight)[2] == 16, 30_000)

def graph():
    global loss
    loss = (weight * 2).exp().sin().sum()
    time.sleep(0)
    loss.backward()

def saved(_):
    try:
        return sum(map(torch.is_tensor, graphs.kept_by([loss.grad_fn], set()))) > 1
    except graphs.BackwardPassRuns:
        return False

graph()
race(graph, saved, 100)

def frame(depth=5):
    for step in range(3):
        local = [step] * 3
    return frame(depth - 1) if depth else local

def variable(thread):
    return frames.find(thread.ident, __file__, "local", frames.Scope.OWN_FUNCTIONS) is not frames.ABSENT

race(frame, variable, 5000)
"""


@pytest.mark.slow
def test_storages_graphs_and_frames_can_be_read_while_another_thread_frees_them(tmp_path):
    (script := tmp_path / "races.py").write_text(RACES)

    done = subprocess.run([sys.executable, script], capture_output=True, text=True)

    assert (done.returncode, done.stdout.split()) == (0, ["storage", "graph", "frame"]), done.stderr
