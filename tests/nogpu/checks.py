"""Checks of the stand-in itself, with the real PyTorch, pynvml and CuPy on top of it.

They need a process of their own: ../cuda/test_nogpu.py starts one, with the devices they expect.
"""

import contextlib
import ctypes
import io
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pynvml
import pytest
import torch
from cuda.bindings import driver
from torch import cuda

from gpucells.cuda import ipc
from gpucells.tensors.blocks import Block

MIB = 1 << 20
runtime = ctypes.CDLL(None)  # for the calls that torch does not offer


@pytest.fixture(autouse=True)
def idle_device():
    yield
    cuda.synchronize()
    cuda.empty_cache()


@contextlib.contextmanager
def traced():
    calls = []
    with open(os.environ["NOGPU_TRACE"]) as trace:
        trace.seek(0, os.SEEK_END)
        yield calls
        calls += map(json.loads, trace)


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def in_process(code, stdin="", **env):
    """Run code in a new interpreter, for settings that are read once and for fatal errors."""
    env = {**os.environ, "NOGPU_TRACE": os.devnull, **env}
    return subprocess.run(
        [sys.executable, "-uc", "import torch\n" + code], input=stdin, env=env, capture_output=True, text=True
    )


def busy(stream, seconds=0.4):
    with cuda.stream(stream):
        cuda._sleep(int(seconds * 1e9))


def mark(stream):
    return stream.record_event(cuda.Event(enable_timing=True))


def block(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


# Devices, memory and models


def test_copies_carry_values():
    assert cuda.is_available()
    assert cuda.device_count() == 2
    host = torch.arange(8.0).pin_memory()
    assert host.is_pinned()
    with traced() as calls:
        assert host.cuda().clone().to("cuda:1").tolist() == host.tolist()
    assert [c["kind"] for c in calls if c["kind"]] == ["H2D", "D2D", "P2P", "D2H"]


def test_zeroing_writes_zeros_and_no_further():
    whole = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
    for dtype in *whole, torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat, torch.cdouble:
        x = torch.ones(9, dtype=dtype).cuda()
        x[1:8].zero_()
        assert x.tolist() == [1, *[0] * 7, 1], dtype


def test_registered_memory_is_pinned():
    host = torch.ones(1024)
    assert cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0) == cuda.cudart().cudaError.success
    assert host.is_pinned() and host[5:].is_pinned()
    assert host.cuda().tolist() == host.tolist()
    assert runtime.cudaHostUnregister(ctypes.c_void_p(host.data_ptr())) == 0
    assert not host.is_pinned()
    assert runtime.cudaHostUnregister(ctypes.c_void_p(host.data_ptr())) == runtime.cudaGetLastError() == 713


def test_managed_memory_says_so():
    pointer, attributes = ctypes.c_void_p(), (ctypes.c_int * 32)()
    assert runtime.cudaMallocManaged(ctypes.byref(pointer), ctypes.c_size_t(MIB), 1) == 0
    assert runtime.cudaPointerGetAttributes(attributes, pointer) == 0
    assert attributes[0] == 3  # cudaMemoryTypeManaged
    assert runtime.cudaFree(pointer) == 0


def test_allocator_counts_and_runs_out():
    before, stream, pool = cuda.memory_allocated(), cuda.Stream(), cuda.MemPool()
    with cuda.stream(stream), cuda.use_mem_pool(pool):
        x = block(100)
    assert cuda.memory_allocated() - before == 100 * MIB
    (segment,) = [s for s in cuda.memory_snapshot() if s["address"] == x.data_ptr()]
    assert (segment["stream"], segment["segment_pool_id"]) == (stream.cuda_stream, pool.id)
    del x
    with pytest.raises(torch.OutOfMemoryError):
        block(5000)
    in_thread(lambda: cuda.set_per_process_memory_fraction(0.1))  # applies to every thread
    with pytest.raises(torch.OutOfMemoryError):
        block(1000)
    cuda.set_per_process_memory_fraction(1.0)
    block(1000)


def test_training_step_stays_on_its_stream():
    stream = cuda.Stream()
    with cuda.stream(stream), traced() as calls:
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        x, y = torch.randn(32, 64, device="cuda"), torch.randint(10, (32,), device="cuda")
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    kernels = [c for c in calls if c["kind"] == "kernel"]
    assert {c["stream"] for c in kernels} == {stream.cuda_stream}
    assert len({c["thread"] for c in kernels}) == 2  # backward runs on autograd's own thread


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
def test_attention_and_optimizers_run_under_autocast(dtype, capfd):
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).cuda()
    x = torch.randn(2, 16, 64, device="cuda")
    with traced() as calls:
        with torch.autocast("cuda", dtype, enabled=bool(dtype)):
            loss = (layer(x) @ x.mT).sum()
        loss.backward()
        torch.optim.SGD(layer.parameters(), momentum=0.9).step()
        torch.optim.Adam(layer.parameters(), fused=True).step()
    assert all(p.grad is not None for p in layer.parameters())
    assert any("flash" in c["kernel"] or "fmha" in c["kernel"] for c in calls)
    assert "not implemented" not in capfd.readouterr().err


# PyTorch's race detector


def sanitized_handoff(between, read=lambda x: x + 1):
    """Write on one thread and stream, then read on another pair. True if a race is reported."""
    from torch.cuda import _sanitizer

    def task(stream, body):
        # The mode is per thread. Entering the one shared instance gives all threads one history.
        with _sanitizer.cuda_sanitizer.dispatch, cuda.stream(stream):
            body(x)

    x, a, b = torch.zeros(8, device="cuda"), cuda.Stream(), cuda.Stream()
    cuda.synchronize()
    in_thread(lambda: task(a, lambda x: x.add_(1)))
    between(a, b)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            in_thread(lambda: task(b, read))
    except _sanitizer.CUDASanitizerErrors:
        return True
    return False


def test_sanitizer_sees_a_missing_wait_across_threads():
    assert sanitized_handoff(lambda a, b: None)
    assert not sanitized_handoff(lambda a, b: b.wait_event(a.record_event()))


def test_sanitizer_has_blind_spots():
    assert not sanitized_handoff(lambda a, b: None, read=lambda x: x[1:] + 1)  # an offset view
    assert not sanitized_handoff(lambda a, b: cuda.synchronize(1))  # a sync of the wrong device
    assert sanitized_handoff(lambda a, b: a.record_event().query())  # polling is not seen as a sync


# Trace and device time


def test_handoff_copies_nothing_and_never_blocks():
    a, b = cuda.Stream(), cuda.Stream()

    def produce():
        with cuda.stream(a):
            return torch.ones(MIB, device="cuda"), a.record_event()

    def consume():
        with cuda.stream(b):
            b.wait_event(ready)
            return x * 2, threading.get_native_id()

    with traced() as calls:
        x, ready = in_thread(produce)
        _, consumer = in_thread(consume)
    assert not [c for c in calls if "Memcpy" in c["call"] or "Synchronize" in c["call"]]
    assert [c["stream"] for c in calls if c["kind"] == "kernel"] == [a.cuda_stream, b.cuda_stream]
    assert [(c["thread"], c["event"]) for c in calls if "Wait" in c["call"]] == [(consumer, ready.cuda_event)]


def test_streams_overlap_and_outlive_the_host():
    a, b, idle = cuda.Stream(), cuda.Stream(), cuda.Stream()
    start = mark(a)
    busy(a), busy(b)
    a.wait_stream(b)
    end = mark(a)
    finished = end.query()
    host = mark(idle)  # how long the host took to get here, which depends on the machine's load
    cuda.synchronize()
    assert 400 <= start.elapsed_time(end) <= start.elapsed_time(host) + 400
    assert not finished or start.elapsed_time(host) >= 400


def blocking_stream():
    handle = ctypes.c_void_p()
    assert runtime.cudaStreamCreateWithPriority(ctypes.byref(handle), 0, 0) == 0
    return cuda.ExternalStream(handle.value)


@pytest.mark.parametrize("operation", ["kernel", "copy", "memset", "record", "wait"])
def test_work_on_the_legacy_stream_is_a_barrier_for_blocking_streams(operation):
    x, y = block(1), block(1)
    legacy, before, after, free = cuda.default_stream(), blocking_stream(), blocking_stream(), cuda.Stream()
    long_done = mark(free)
    busy(before, 0.2)
    end = mark(before)
    unordered = mark(after)
    {
        "kernel": lambda: x.add_(1),
        "copy": lambda: x.copy_(y),
        "memset": x.zero_,
        "record": legacy.record_event,
        "wait": lambda: legacy.wait_event(long_done),
    }[operation]()
    ordered, host = mark(after), mark(free)
    cuda.synchronize()
    assert end.elapsed_time(ordered) >= 0
    assert unordered.elapsed_time(host) >= 0  # blocking streams do not wait for each other


def test_blocking_streams_and_the_legacy_stream_wait_for_each_others_events():
    legacy, blocking, free = cuda.default_stream(), blocking_stream(), cuda.Stream()
    for first, second in (legacy, blocking), (blocking, legacy):
        busy(free, 0.2)
        first.wait_event(end := mark(free))
        later = mark(second)
        second.synchronize()
        assert end.query() and end.elapsed_time(later) >= 0


def test_missing_wait_reads_stale_values():
    def handoff(wait):
        x, new, a, b = torch.zeros(1, device="cuda"), torch.ones(1).cuda(), cuda.Stream(), cuda.Stream()
        busy(a)
        with cuda.stream(a):
            x.copy_(new)
        if wait:
            b.wait_stream(a)
        with cuda.stream(b):
            value = x.item()
        cuda.synchronize()
        return value

    assert (handoff(wait=False), handoff(wait=True)) == (0, 1)


def test_missing_record_stream_corrupts_values():
    def handoff(record):
        a, b = cuda.Stream(), cuda.Stream()
        with cuda.stream(a):
            x = torch.tensor([1.0]).cuda()
        b.wait_stream(a)
        busy(b)
        with cuda.stream(b):
            y = x.clone()
        if record:
            x.record_stream(b)
        del x
        with cuda.stream(a):
            torch.tensor([666.0]).cuda()
        b.synchronize()
        return y.item()

    assert (handoff(record=False), handoff(record=True)) == (666, 1)


def test_device_assert_is_sticky_and_freeing_then_aborts():
    result = in_process("""
x, other = torch.zeros(1, device="cuda"), torch.cuda.Stream()
x.record_stream(other)
torch._assert_async(torch.tensor(False, device="cuda"))
for call in torch.cuda.synchronize, other.query, lambda: x + 1:
    try: call()
    except torch.AcceleratorError as error: print(str(error).splitlines()[0])
del x
print("survived")
""")
    assert result.stdout == "CUDA error: device-side assert triggered\n" * 3, result
    assert result.returncode == -signal.SIGABRT, result


# Graphs

UNSUPPORTED, INVALIDATED = 900, 901


def test_a_graph_runs_at_each_launch_on_the_launching_stream():
    x, y = torch.ones(4).cuda(), torch.zeros(4, device="cuda")
    graph, stream, side = cuda.CUDAGraph(), cuda.Stream(), cuda.Stream()
    with cuda.graph(graph):
        side.wait_stream(cuda.current_stream())
        busy(cuda.current_stream(), 0.1), busy(side, 0.2)
        with cuda.stream(side):
            assert cuda.is_current_stream_capturing()
            y.copy_(x)
        cuda.current_stream().wait_stream(side)
        x.zero_()
    cuda.synchronize()
    assert (x.tolist(), y.tolist()) == ([1] * 4, [0] * 4)
    for value in 2, 3:
        x.copy_(torch.full((4,), value))
        with cuda.stream(stream):
            start = mark(stream)
            graph.replay()
            end, host = mark(stream), mark(side)
            assert (x.tolist(), y.tolist()) == ([0] * 4, [value] * 4)
        assert 200 <= start.elapsed_time(end) <= start.elapsed_time(host) + 200


def test_graphed_and_compiled_models_replay():
    model, x = torch.nn.Linear(8, 8).cuda(), torch.randn(4, 8, device="cuda")
    graphed = cuda.make_graphed_callables(torch.nn.Linear(8, 8).cuda(), (x,))
    compiled = torch.compile(model, backend="cudagraphs")
    for _ in range(3):
        with torch.no_grad():
            compiled(x)
    with traced() as calls:
        graphed(x).sum().backward()
        with torch.no_grad():
            compiled(x)
    assert sum(c["call"] == "cudaGraphLaunch" for c in calls) == 3
    assert not [c for c in calls if "cublas" in c["call"]]


def raw_capture(stream, mode, action):
    """What `action` returns during a capture, and then the status of ending that capture."""
    handle, graph = ctypes.c_void_p(stream.cuda_stream), ctypes.c_void_p()
    modes = ["global", "thread_local", "relaxed"]
    assert runtime.cudaStreamBeginCapture(handle, modes.index(mode)) == 0
    try:
        result = action()
    finally:
        status = runtime.cudaStreamEndCapture(handle, ctypes.byref(graph))
        runtime.cudaGraphDestroy(graph)
        runtime.cudaGetLastError()
    return result, status


@pytest.mark.parametrize(
    "name", ["EventQuery", "EventSynchronize", "StreamQuery", "StreamSynchronize", "Malloc", "Free"]
)
@pytest.mark.parametrize(
    ("mode", "caller", "allowed"),
    [
        ("global", "other", False),
        ("global", "relaxed", True),
        ("global", "own", False),
        ("thread_local", "other", True),
        ("thread_local", "own", False),
        ("relaxed", "own", True),
    ],
)
def test_capture_modes_forbid_unsafe_calls(name, mode, caller, allowed):
    other, pointer = cuda.Stream(), ctypes.c_void_p()
    event = other.record_event()
    assert runtime.cudaMalloc(ctypes.byref(pointer), 8) == 0
    arguments = {
        "E": [ctypes.c_void_p(event.cuda_event)],
        "S": [ctypes.c_void_p(other.cuda_stream)],
        "M": [ctypes.byref(ctypes.c_void_p()), 0],
        "F": [pointer],
    }[name[0]]

    def call():
        if caller == "relaxed":
            runtime.cudaThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(2)))
        return getattr(runtime, "cuda" + name)(*arguments)

    outcome = raw_capture(cuda.Stream(), mode, call if caller == "own" else lambda: in_thread(call))
    assert outcome == ((0, 0) if allowed else (UNSUPPORTED, INVALIDATED))
    assert event.query()  # the error is not sticky


def test_some_calls_spoil_a_capture_in_any_mode():
    stream, side = cuda.Stream(), cuda.Stream()
    outside = side.record_event()

    def outcome(action, stream=stream):
        return raw_capture(stream, "relaxed", action)

    def wait_outside():
        return runtime.cudaStreamWaitEvent(*map(ctypes.c_void_p, (stream.cuda_stream, outside.cuda_event)), 0)

    assert outcome(lambda: in_thread(runtime.cudaDeviceSynchronize)) == (UNSUPPORTED, INVALIDATED)
    assert outcome(lambda: (side.wait_stream(stream), busy(side)))[1] == 904  # unjoined
    assert outcome(wait_outside) == (905, INVALIDATED)
    assert outcome(lambda: runtime.cudaStreamQuery(None)) == (0, 0)
    assert outcome(lambda: runtime.cudaStreamQuery(None), blocking_stream()) == (906, INVALIDATED)


def test_torch_reports_a_capture_that_another_thread_spoiled():
    result = in_process("""
from concurrent.futures import ThreadPoolExecutor
x, event = torch.ones(1).cuda(), torch.cuda.Stream().record_event()
try:
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        print(str(ThreadPoolExecutor().submit(event.query).exception()).splitlines()[0])
except torch.AcceleratorError as error: print(str(error).splitlines()[0])
print(x.item())
""")
    assert result.stdout.splitlines() == [
        "CUDA error: operation not permitted when stream is capturing",
        "CUDA error: operation failed due to a previous error during capture",
        "1.0",
    ], result


# PyTorch's other allocators

ALLOCATOR = """
from torch import cuda
from cuda.bindings import driver
def block(mib): return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
def taken(): return (free - cuda.mem_get_info()[0]) >> 20
free = cuda.mem_get_info()[0]
x, host = block(100), torch.arange(25 << 20, dtype=torch.int32).view(torch.uint8)
assert x.copy_(host).cpu().equal(host)
print(cuda.memory_allocated() >> 20, taken(), driver.cuIpcGetMemHandle(x.data_ptr())[0].name)
del x
print(cuda.memory_allocated() >> 20, cuda.memory_reserved() >> 20, cuda.max_memory_allocated() >> 20, taken())
cuda.empty_cache()
print(cuda.memory_reserved(), taken())
for stream in cuda.Stream(), cuda.Stream():
    with cuda.stream(stream): block(free * 2 // 3 >> 20)
try: block(5000)
except torch.OutOfMemoryError: print("full")
x, graph = torch.ones(1).cuda(), cuda.CUDAGraph()
with cuda.graph(graph): y = x.clone().clone()
graph.replay()
print(y.to("cuda:1").item())
"""


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_other_allocators_take_and_return_device_memory(setting):
    result = in_process(ALLOCATOR, PYTORCH_CUDA_ALLOC_CONF=setting)
    assert result.stdout == "100 100 CUDA_ERROR_INVALID_VALUE\n0 100 100 100\n0 0\nfull\n1.0\n", result
    assert "nogpu" not in result.stderr


def test_a_pool_reuses_memory_only_after_its_free():
    def allocate(stream):
        pointer = ctypes.c_void_p()
        assert runtime.cudaMallocAsync(ctypes.byref(pointer), MIB, ctypes.c_void_p(stream.cuda_stream)) == 0
        return pointer.value

    a, b, free = cuda.Stream(), cuda.Stream(), cuda.mem_get_info()[0]
    busy(a)
    end, first = a.record_event(), allocate(a)
    assert runtime.cudaFreeAsync(ctypes.c_void_p(first), ctypes.c_void_p(a.cuda_stream)) == 0
    second = allocate(b)
    assert (second != first and allocate(a) == first) or end.query()
    for pointer in {first, second}:
        runtime.cudaFree(ctypes.c_void_p(pointer))
    runtime.cudaGetLastError()
    cuda.synchronize()  # trims to the release threshold, which is 0
    assert cuda.mem_get_info()[0] == free


# NVML and MIG


def test_nvml_follows_torch():
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{cuda.get_device_properties(0).uuid}")
    x = block(300)
    free, total = cuda.mem_get_info()
    assert pynvml.nvmlDeviceGetMemoryInfo(gpu).used == total - free > x.numel()
    assert [p.pid for p in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)] == [os.getpid()]
    busy(cuda.Stream())
    assert pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu == 100
    with pytest.raises(pynvml.NVMLError_NotSupported):
        pynvml.nvmlDeviceGetMigMode(gpu)


def test_mig_slices_are_listed_and_selectable():
    pynvml.nvmlInit()
    a100 = pynvml.nvmlDeviceGetHandleByIndex(2)
    assert pynvml.nvmlDeviceGetMigMode(a100) == [1, 1]
    assert pynvml.nvmlDeviceGetMaxMigDeviceCount(a100) == 7
    slices = [pynvml.nvmlDeviceGetMigDeviceHandleByIndex(a100, i) for i in (0, 2, 3)]
    assert [pynvml.nvmlDeviceGetName(s).split()[-1] for s in slices] == ["1g.5gb", "2g.10gb", "3g.20gb"]
    assert [pynvml.nvmlDeviceGetAttributes(s).gpuInstanceSliceCount for s in slices] == [1, 2, 3]
    with pytest.raises(pynvml.NVMLError_NotFound):
        pynvml.nvmlDeviceGetMigDeviceHandleByIndex(a100, 1)
    with pytest.raises(pynvml.NVMLError_NoPermission):
        pynvml.nvmlDeviceGetMemoryInfo(a100)
    for handle in a100, slices[0]:
        with pytest.raises(pynvml.NVMLError_NotSupported):
            pynvml.nvmlDeviceGetUtilizationRates(handle)
    result = in_process(
        "print(torch.cuda.device_count(), torch.cuda.mem_get_info()[1])",
        CUDA_VISIBLE_DEVICES=pynvml.nvmlDeviceGetUUID(slices[1]),
    )
    assert result.stdout == f"1 {pynvml.nvmlDeviceGetMemoryInfo(slices[1]).total}\n", result


# Several processes

IMPORTER = """
import sys
from gpucells.tensors import blocks
from gpucells.cuda import ipc
block = ipc.attach(bytes.fromhex(sys.stdin.readline()), 0, 4 << 20, 0)
data = torch.empty(0, dtype=torch.uint8, device="cuda").set_(block.storage(0, block.nbytes))
print(data[5].item(), torch.cuda.mem_get_info()[0])
data.copy_(torch.zeros_like(data, device="cpu"))
torch.cuda.synchronize()
"""


FORKS = """
import ctypes, os, signal, threading, time
c, out = ctypes.CDLL(None), ctypes.byref(ctypes.c_void_p())
def fork():
    if not os.fork():
        signal.alarm(20)
        print([c.cudaGetDeviceCount(out), c.cuInit(0), c.cudaMalloc(out, 8), c.cudaDeviceSynchronize()])
        os._exit(0)
    assert os.wait()[1] == 0
fork()
x, big = torch.ones(1).cuda(), torch.empty(8 << 20, dtype=torch.uint8, device="cuda")
def hold_the_lock():
    while forking: c.cudaMemset(ctypes.c_void_p(big.data_ptr()), 1, big.nbytes), time.sleep(1e-4)
forking = True
(thread := threading.Thread(target=hold_the_lock)).start()
for _ in range(10): fork()
forking = False
thread.join()
print(x.tolist())
"""


def exported(tensor):
    return ipc.export(Block.behind(tensor))[0]


def test_another_process_maps_the_same_memory_and_shares_the_device():
    data = torch.full((4 * MIB,), 7, dtype=torch.uint8).cuda()
    free = cuda.mem_get_info()[0]
    result = in_process(IMPORTER, stdin=exported(data).hex())
    assert result.stdout == f"7 {free - 256 * MIB}\n", result
    assert not data.cpu().any()
    assert cuda.mem_get_info()[0] == free


def test_a_handle_opens_only_in_another_process_on_the_same_device():
    handle = exported(data := block(4))
    with pytest.raises(RuntimeError, match="INVALID_CONTEXT"):
        ipc.attach(handle, 0, data.nbytes, 0)
    assert "INVALID_VALUE" in in_process(IMPORTER, stdin=handle.hex(), CUDA_VISIBLE_DEVICES="1").stderr
    status, *_ = in_thread(lambda: driver.cuIpcGetMemHandle(data.data_ptr()))
    assert status is driver.CUresult.CUDA_ERROR_INVALID_CONTEXT


def test_freeing_what_another_process_maps_is_fatal():
    result = in_process(f"""
import subprocess, sys
from gpucells.tensors import blocks
from gpucells.cuda import ipc
data = torch.zeros(4 << 20, dtype=torch.uint8, device="cuda")
code = {"import torch" + IMPORTER + "sys.stdin.read()"!r}
other = subprocess.Popen([sys.executable, "-uc", code], stdin=-1, stdout=-1, text=True)
print(ipc.export(blocks.Block.behind(data))[0].hex(), file=other.stdin, flush=True)
other.stdout.readline()
del data
torch.cuda.empty_cache()
""")
    assert result.returncode == -signal.SIGABRT
    assert "freed while another process mapped it" in result.stderr


def test_a_forked_child_has_cuda_only_if_its_parent_had_not_started_it():
    with traced() as calls:
        result = in_process(FORKS, NOGPU_TRACE=os.environ["NOGPU_TRACE"])
    assert result.stdout == "[0, 0, 0, 0]\n" + "[3, 3, 3, 3]\n" * 10 + "[1.0]\n", result
    refused = [c["kernel"] for c in calls if c["call"] == "after fork"]
    assert refused == ["cudaGetDeviceCount", "cuInit", "cudaMalloc", "cudaDeviceSynchronize"] * 10


# Green contexts and CuPy


def green_context(sms):
    return cuda.green_contexts.GreenContext.create(num_sms=sms, device_id=0)


def test_green_context_gives_streams():
    torch.zeros(1, device="cuda")
    context = green_context(16)
    stream = context.Stream()
    with cuda.stream(stream), traced() as calls:
        torch.ones(1, device="cuda")
    assert [c["stream"] for c in calls if c["kind"] == "kernel"] == [stream.cuda_stream]
    with pytest.raises(RuntimeError):
        green_context(1000)


def test_cupy_shares_streams_and_memory():
    pytest.importorskip("nogpu_cupy", exc_type=ModuleNotFoundError)
    import cupy

    tensor, stream = torch.arange(4.0).cuda(), cuda.Stream()
    with cuda.stream(stream), cupy.cuda.Stream.from_external(stream):
        array = cupy.asarray(np.arange(4.0))
        with traced() as calls:
            assert cupy.from_dlpack(tensor).data.ptr == tensor.data_ptr()
            assert torch.from_dlpack(array).data_ptr() == array.data.ptr
            array + 1
        assert torch.from_dlpack(array).tolist() == [0, 1, 2, 3]
    assert [(c["kind"], c["stream"]) for c in calls if c["kind"]] == [("kernel", stream.cuda_stream)]
    assert cupy.get_default_memory_pool().used_bytes() > 0
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(1 << 40)
