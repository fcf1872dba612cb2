"""The example notebooks under `gpucells run`, on the CUDA path."""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import nbformat
import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).resolve().parents[2] / "example_notebooks"


def run_example(name, machine, folder):
    """Return what it printed, and when each task began and ended."""
    machine.require()
    env = machine.environment(folder)
    machine.prepare_notebooks(folder)
    command = [*machine.launcher, sys.executable, "-m", "gpucells", "run", str(EXAMPLES / f"{name}.ipynb")]
    options = ["-o", "out.ipynb", "--trace", "timeline.json"]
    result = subprocess.run([*command, *options], cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr

    cells = nbformat.read(folder / "out.ipynb", nbformat.NO_CONVERT).cells
    printed = "".join(output.get("text", "") for cell in cells for output in cell.get("outputs", ()))
    events = json.loads((folder / "timeline.json").read_text())["traceEvents"]
    places = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    tasks = [event for event in events if event.get("cat") == "task"]
    assert {(task["args"]["state"], places[task["pid"]]) for task in tasks} == {("done", "cuda:0")}
    return printed, {task["name"]: (task["ts"], task["ts"] + task["dur"]) for task in tasks}


def launches(folder):
    """The stand-in's kernel launches, by stream."""
    found = defaultdict(list)
    with open(folder / "trace") as trace:
        for call in map(json.loads, trace):
            if call["kind"] == "kernel":
                found[call["stream"]].append(call)
    return found


def test_the_quick_start_trains_on_two_streams_at_once(gpu_machine, tmp_path):
    printed, tasks = run_example("quick_start", gpu_machine, tmp_path)

    assert tasks["large"][0] < tasks["small"][1]
    if gpu_machine.pretend_gpus:
        first, second = (calls for stream, calls in launches(tmp_path).items() if stream and len(calls) > 500)
        assert second[0]["time"] < first[-1]["time"]
    else:
        assert printed.count("Above 85% on held-out images: True") == 2


def test_the_graphed_sweep_replays_on_several_streams(gpu_machine, tmp_path):
    printed, _ = run_example("graphed_sweep", gpu_machine, tmp_path)

    if gpu_machine.pretend_gpus:
        with open(tmp_path / "trace") as trace:
            replays = [call["stream"] for call in map(json.loads, trace) if call["call"] == "cudaGraphLaunch"]
        assert len(replays) == 800 and len(set(replays)) > 1 and 0 not in replays
    else:
        assert "All are above 90%: True" in printed


def test_the_pipeline_hands_one_tensor_from_torch_to_cupy_and_back(gpu_machine, tmp_path):
    printed, tasks = run_example("torch_cupy_pipeline", gpu_machine, tmp_path)

    assert tasks.keys() == {"load", "normalise", "classify"}
    assert "Same memory: True" in printed
    if gpu_machine.pretend_gpus:
        by_stream = launches(tmp_path)
        of_cupy = {
            stream for stream, calls in by_stream.items() for call in calls if "cupy" in call["kernel"]
        }
        assert of_cupy and 0 not in of_cupy
        assert len(by_stream) > 1
    else:
        assert "Normalised in place: True" in printed
