"""The inventory of GPUs and slices, and `gpucells doctor`, in processes on the stand-in driver."""

import inspect
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from harness.machines import stand_in

from gpucells.cuda.devices.inventory import Inventory
from gpucells.cuda.devices.nvml import Driver
from gpucells.headless import cli, doctor
from gpucells.model.devices import DeviceInfo, profile_in

MIB = 1 << 20
MIXED = "4096,8192,1g.5gb+-+2g.10gb+1g.5gb"  # listed as GPU, GPU, MIG GPU, and three slices


@pytest.fixture
def python(tmp_path):
    def run(gpus, *arguments, **variables):
        machine = stand_in(gpus)
        machine.require()
        env = machine.environment(tmp_path) | variables
        command = [*machine.launcher, sys.executable, *arguments]
        result = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


@pytest.fixture
def inside(python):
    """Runs a function of this file in a process of its own."""

    def run(function, gpus, **variables):
        python(gpus, "-c", f"{PRELUDE}\n{inspect.getsource(function)}\n{function.__name__}()", **variables)

    return run


def failing(call):
    """Makes one pynvml function raise."""
    from unittest import mock

    import pynvml

    return mock.patch.object(pynvml, call, side_effect=pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST))


def survive_each_failure():
    """Yields each call that an inventory makes, with what it lists when that call fails."""
    from unittest import mock

    import pynvml

    def listed():
        inventory = Inventory()
        devices = inventory.devices()
        inventory.close()
        return devices

    functions = {name: getattr(pynvml, name) for name in dir(pynvml) if name.startswith("nvml")}
    spies = {name: mock.Mock(wraps=value) for name, value in functions.items() if type(value) is type(listed)}
    with mock.patch.multiple(pynvml, **spies):
        healthy = listed()
    for call in [name for name, spy in spies.items() if spy.called]:
        with failing(call):
            devices = listed()
        for wanted in (device for device in healthy if device.index is not None):
            [got] = [device for device in devices if device.index == wanted.index]
            for field in "name", "uuid", "profile", "total_bytes", "multiprocessors", "unusable":
                assert getattr(got, field) == getattr(wanted, field), (call, field, got)
            assert got.used_bytes in (None, wanted.used_bytes), (call, got)
        assert all(device.total_bytes != 0 for device in devices), call
        yield call, devices


PRELUDE = "\n".join(
    [
        "import os, sys",
        "from dataclasses import replace",
        "from gpucells.cuda.devices.inventory import Inventory",
        f"MIB = {MIB}",
        inspect.getsource(failing),
        inspect.getsource(survive_each_failure),
    ]
)


def _before_cuda():
    import pynvml

    inventory = Inventory()
    small, large, gpu, *slices = devices = inventory.devices()
    assert [device.profile for device in devices] == [None, None, None, "1g.5gb", "2g.10gb", "1g.5gb"]
    assert (small.total_bytes, small.used_bytes, small.utilization) == (4096 * MIB, 0, 0)
    assert [device.peers for device in devices] == [(large.uuid,), (small.uuid,), (), (), (), ()]
    assert [device.partitioned for device in devices] == [False, False, True, False, False, False]
    assert "slices" in gpu.unusable
    assert (gpu.total_bytes, gpu.used_bytes, gpu.utilization) == (None, None, None)
    assert {(one.parent, one.utilization) for one in slices} == {(gpu.uuid, None)}
    assert [one.multiprocessors for one in slices] == [14, 28, 14]
    assert {device.index for device in devices} == {None}
    with failing("nvmlDeviceGetName"):
        assert [one.profile for one in Inventory().devices()] == [one.profile for one in devices]

    for setting, expected in {
        "": [],
        "1": [1],
        "1, 0": [0, 1],
        "2": [3, 4, 5],
        "0,1,2,3,4": [0, 1, 3, 4, 5],
        "0,-1,1": [0],
        "0,9,1": [0],
        "0,,1": [0],
        "none": [],
        "0,1,0": [],
        f"1,{large.uuid}": [],
        large.uuid: [1],
        f"{large.uuid[:8]},GPU-ffff,{small.uuid}": [1],
        "GPU-": [],
        "MIG-4": [],  # all three slices begin so
        gpu.uuid: [3, 4, 5],
        f"{slices[2].uuid},{slices[0].uuid}": [3, 5],
        f"MIG-{gpu.uuid}/3/0": [4],
        f"MIG-{gpu.uuid}/2/0": [],  # the empty slot
    }.items():
        os.environ["CUDA_VISIBLE_DEVICES"] = setting
        now = inventory.devices()
        assert [at for at, device in enumerate(now) if not device.unusable] == expected, setting
        assert all("CUDA_VISIBLE" in one.unusable for one in now if one.unusable and not one.partitioned)
    assert "torch" not in sys.modules

    pynvml.nvmlShutdown()  # for the inventory that was left open
    inventory.close()
    assert inventory.devices() == ()
    try:
        pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError_Uninitialized:
        return
    raise AssertionError("NVML is still in use")


def _whole_gpus():
    import torch

    inventory = Inventory()
    assert {device.index for device in inventory.devices()} == {None}
    assert not torch.cuda.is_initialized()
    torch.cuda.init()
    assert [(one.index, one.used_bytes) for one in inventory.devices()] == [(1, 0), (None, 0), (0, 0)]

    held = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda:0")
    first, hidden, last = inventory.devices()
    assert last.used_bytes >= held.nbytes
    assert (first.used_bytes, first.multiprocessors, first.unusable) == (0, 108, None)
    assert "CUDA_VISIBLE_DEVICES" in hidden.unusable

    results = dict(survive_each_failure())
    assert {one.used_bytes for one in results["nvmlDeviceGetMemoryInfo"]} == {None}
    assert {one.utilization for one in results["nvmlDeviceGetUtilizationRates"]} == {None}
    assert results["nvmlDeviceGetP2PStatus"] == tuple(replace(one, peers=()) for one in (first, hidden, last))
    assert [(one.index, one.used_bytes) for one in results["nvmlInit"]] == [(0, None), (1, None)]

    # As where CUDA numbers the GPUs differently from NVML: what it enumerates decides.
    os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
    assert [bool(one.unusable) for one in Inventory().devices()] == [False, True, False]

    sys.modules["pynvml"] = None
    assert [one.uuid for one in Inventory().devices()] == [last.uuid, first.uuid]


def _slices():
    from types import SimpleNamespace

    import torch

    whole, _, gpu, first, second, third = Inventory().devices()
    os.environ["CUDA_VISIBLE_DEVICES"] = f"{second.uuid},{third.uuid},{first.uuid},{whole.uuid}"
    torch.cuda.init()
    devices = Inventory().devices()
    assert [one.index for one in devices] == [None, None, None, None, 0, 1]
    assert [bool(one.unusable) for one in devices] == [False, True, True, False, False, False]
    results = dict(survive_each_failure())
    assert results["nvmlDeviceGetMigMode"] == results["nvmlDeviceGetMaxMigDeviceCount"] == devices
    assert [one.parent for one in results["nvmlDeviceGetMigDeviceHandleByIndex"][3:]] == [gpu.uuid] * 2

    def with_the_parents_uuid(index, real=torch.cuda.get_device_properties):
        fields = {
            name: getattr(real(index), name) for name in ("name", "total_memory", "multi_processor_count")
        }
        return SimpleNamespace(**fields, uuid=gpu.uuid.removeprefix("GPU-"))

    torch.cuda.get_device_properties = with_the_parents_uuid
    assert Inventory().devices() == devices
    with failing("nvmlInit"):
        alone = [(one.index, one.profile, one.uuid) for one in Inventory().devices()]
    assert alone == [(0, "2g.10gb", None), (1, "1g.5gb", None)]


@pytest.mark.gpu
def test_devices_are_listed_and_filtered_without_torch(inside):
    inside(_before_cuda, MIXED)


@pytest.mark.gpu
def test_gpus_get_their_cuda_index_whichever_call_fails(inside):
    inside(_whole_gpus, "4096,8192,4096", CUDA_VISIBLE_DEVICES="2,0")


@pytest.mark.gpu
def test_slices_get_their_cuda_index_whichever_call_fails(inside):
    inside(_slices, MIXED, NOGPU_MIG_LIMIT="2")


@pytest.mark.parametrize(
    ("name", "profile"),
    [
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "1g.10gb"),
        ("NVIDIA A100-SXM4-40GB MIG 1c.3g.20gb", "1c.3g.20gb"),
        ("NVIDIA A100-SXM4-40GB MIG 3c.3g.20gb", "3g.20gb"),
        ("Some Future GPU MIG 12g.512gb+me.all", "12g.512gb+me.all"),
        ("NVIDIA RTX PRO 6000 MIG 1g.24gb-me", "1g.24gb-me"),
        ("nvidia.com/mig-1g.5gb.me", "1g.5gb+me"),
        ("NVIDIA A100 80GB", None),
        (None, None),
    ],
)
def test_profiles_are_read_by_pattern(name, profile):
    assert profile_in(name) == profile


@pytest.mark.gpu
def test_doctor_lists_gpus_and_explains_the_unusable(python):
    text = python("4096,8192,1g.5gb,-", "-m", "gpucells", "doctor", CUDA_VISIBLE_DEVICES="1,0")
    text = " ".join(text.split())

    assert "driver 580.00.00 (up to CUDA 13." in text
    assert "4 GiB total, 0 B used peers cuda:0" in text
    assert "unknown total, unknown used unusable it is in MIG mode" in text
    assert "profile 1g.5gb UUID MIG-" in text
    assert "CUDA_VISIBLE_DEVICES='1,0' does not permit it" in text
    assert text.count("in MIG mode with no slices") == 1
    assert text.endswith("can run on cuda:0, cuda:1.")


@pytest.mark.gpu
def test_doctor_without_a_gpu_says_that_tasks_run_on_the_cpu(python, tmp_path):
    extension = tmp_path / "labextensions" / "gpucells"
    extension.mkdir(parents=True)
    (extension / "package.json").write_text('{"version": "9.8"}')

    text = python("", "-m", "gpucells", "doctor", JUPYTER_PATH=str(tmp_path))

    assert "(extension 9.8)" in text
    assert "driver is not loaded" in text
    assert text.count("Fix:") == 1
    assert text.endswith("tasks run on the CPU.\n")


@pytest.mark.parametrize(
    ("torch", "cause"),
    [
        (doctor.Torch("2.14.1+cpu", None, "not compiled with CUDA"), "has no CUDA"),
        (doctor.Torch("2.14.1", "13.0", "insufficient driver"), "driver is too old"),
        (doctor.Torch("2.14.1", "12.8", "devices busy"), "could not start CUDA: devices busy"),
        (doctor.Torch(error="no libcudnn"), "cannot be imported: no libcudnn"),
    ],
)
def test_doctor_says_why_torch_cannot_use_a_gpu(torch, cause):
    text = doctor.report(torch, Driver("550.54", (12, 4)), [DeviceInfo("NVIDIA L4", "GPU-1")], "1.0")

    assert cause in text
    assert text.count("Fix:") == 1


def test_the_command_gives_its_version(capsys):
    from gpucells import __version__

    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])

    assert capsys.readouterr().out == f"gpucells {__version__}\n"
