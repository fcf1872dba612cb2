"""`--backend ray`, on a real cluster of two nodes. All tests share it, and most share a kernel."""

import re

import pytest
from harness.ray_cluster import RayCluster

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]

ACTOR = "ray::GPUCellsWorker"
HELPERS = """
    import ray, torch
    def here():
        return ray.get_runtime_context().get_node_id()[:6], os.environ["CUDA_VISIBLE_DEVICES"]
    def moved(task):
        return [(t.name, t.route, t.source, t.target) for t in gpucells.task(task).transfers]
    """


@pytest.fixture(scope="module")
def cluster():
    cluster = RayCluster()
    yield cluster
    cluster.close()


def finish(kernel, *sources):
    cells = [kernel.run(source) for source in sources]
    kernel.run("%gpuwait")
    return cells[-1]


def make_on_each_node(kernel, cluster):
    """Leaves `near` on the head and `far` on the other node, each with its node's number in it."""
    finish(
        kernel,
        """
        %%gputask --backend ray --map i=range(2) --collect node,part
        meet()
        node, part = here()[0], torch.empty(1 << 20, dtype=torch.int32)
        part.fill_(int(node, 16));
        """,
    )
    order = [kernel.look("node").index(each) for each in (cluster.head, cluster.other)]
    kernel.run(f"near, far = part[{order[0]}], part[{order[1]}]\ndel part")


class TestWithSharedWorkers:
    @pytest.fixture(scope="class")
    @classmethod
    def shared_kernel(cls, cluster):
        with cluster.kernel(INHERITED="secret") as kernel:
            kernel.run(HELPERS)
            yield kernel

    @pytest.fixture
    def kernel(self, shared_kernel):
        yield shared_kernel
        shared_kernel.run("%gpucancel --all")
        shared_kernel.submit("%gpuwait")
        shared_kernel.gates.forget()

    def test_output_and_changes_in_place_come_back(self, kernel):
        kernel.run("class Tally(list):\n    def total(self): return sum(self)\ntally = same = Tally([1])")
        cell = finish(
            kernel,
            """
            %%gputask --backend ray
            import sys
            tally.append(2)
            for n in range(200): print(n)
            print("careful", file=sys.stderr)
            pid = os.getpid()
            tally.total()
            """,
        )
        assert (cell.stdout.split(), cell.stderr, cell.result) == ([*map(str, range(200))], "careful\n", "3")
        assert kernel.look("list(same), pid != os.getpid()") == ([1, 2], True)

    def test_traceback_shows_the_cell(self, kernel):
        kernel.run("def ratio(n):\n    return 1 / n")
        cell = kernel.run("%%gputask --backend ray\nanswer = ratio(0)")
        assert kernel.until_failed(cell) == "ZeroDivisionError: division by zero"
        assert "answer = ratio(0)" in cell.traceback
        assert "return 1 / n" in cell.traceback
        assert "backends" not in cell.traceback

    def test_cancel_keeps_the_worker(self, kernel, cluster):
        kernel.run("%%gputask waits --backend ray\ngate()")
        kernel.until_reached()
        workers = cluster.processes(ACTOR)
        kernel.run("%gpucancel waits")
        assert kernel.outcome("waits") == "cancelled"
        kernel.submit("%gpuwait")
        finish(kernel, "%%gputask --backend ray\npid = os.getpid()")
        assert kernel.look("pid") in [worker.pid for worker in workers]

    def test_map_spreads_over_nodes_and_holds_their_gpus(self, kernel, cluster):
        finish(
            kernel,
            "%%gputask --backend ray --gpus 1 --map i=range(4) --collect at\nmeet(parties=4)\nat = here()",
        )
        expected = [(node, gpu) for node in (cluster.head, cluster.other) for gpu in ("90", "91")]
        assert sorted(kernel.look("at")) == sorted(expected)
        kernel.until(lambda: cluster.free_gpus() == 0, "Ray to count the GPUs as taken")

    def test_tasks_go_to_their_data(self, kernel, cluster):
        make_on_each_node(kernel, cluster)
        for name, node in (("near", cluster.head), ("far", cluster.other)):
            body = f"at, address = here()[0], {name}.data_ptr()"
            finish(kernel, f"%%gputask first --backend ray\n{body}", "before = address")
            finish(kernel, f"%%gputask second --backend ray\n{body}")
            assert kernel.look("at, address == before, moved('first'), moved('second')") == (
                node,
                True,
                [],
                [],
            )

    def test_data_between_workers_does_not_pass_through_the_kernel(self, kernel, cluster):
        make_on_each_node(kernel, cluster)
        kernel.run("real_get, reads = ray.get, []\nray.get = lambda *a: reads.append(1) or real_get(*a)")
        try:
            finish(kernel, "%%gputask join --backend ray\nsums = near[-1].item(), far[-1].item()")
            assert kernel.look("sums, reads") == ((int(cluster.head, 16), int(cluster.other, 16)), [])
            [(_, route, *ends)] = kernel.look("moved('join')")
            assert route == "network"
            assert {re.search("ray:(.*)/gpu", end)[1] for end in ends} == {cluster.head, cluster.other}
            assert kernel.run("far[5].item()").result == str(int(cluster.other, 16))
            assert kernel.look("reads") == [1]
        finally:
            kernel.run("ray.get = real_get")

    def test_large_input_is_sent_once_and_its_changes_come_back(self, kernel):
        kernel.run("data = torch.zeros(1 << 20)\nview = data[-2:]")
        finish(kernel, "%%gputask add --backend ray\ndata += 1")
        assert kernel.run("view.tolist()").result == "[1.0, 1.0]"
        assert [each[:2] for each in kernel.look("moved('add')")] == [("data", "network")] * 2

    def test_variables_that_a_cell_set_travel_and_inherited_ones_do_not(self, kernel):
        show = "%%gputask --backend ray\nos.environ.get('STAGE'), os.environ.get('INHERITED')"
        assert finish(kernel, "os.environ['STAGE'] = 'one'", show).result == "('one', None)"
        assert finish(kernel, "del os.environ['STAGE']", show).result == "(None, None)"

    @pytest.mark.parametrize("folder", ["", "only-here"])
    def test_files_follow_the_task_to_a_node_with_another_disk_and_back(self, kernel, cluster, folder):
        here = cluster.apart / folder
        kernel.run(f"start = os.getcwd(); os.makedirs({str(here)!r}, exist_ok=True); os.chdir({str(here)!r})")
        try:
            kernel.run("""
                from pathlib import Path
                for name in ('given.txt', 'made.txt', 'log.txt', 'gone.txt'): Path(name).write_text('old')
                torch.save(0, 'weights.pt'); os.utime('log.txt', (0, 0))
            """)
            assert not (here / "made.txt").exists()
            body = """
                %%gputask --backend ray
                Path('made.txt').write_text(Path('given.txt').read_text() + '!')
                with open(''.join(reversed('txt.gol')), 'a') as log: log.write('er')
                torch.save(1, 'weights.pt'); os.remove('gone.txt')
                del log
            """
            finish(kernel, body)
            seen = "Path('made.txt').read_text(), Path('log.txt').read_text(), torch.load('weights.pt')"
            assert kernel.look(seen) == ("old!", "older", 1)
            assert kernel.look("sorted(os.listdir())") == ["given.txt", "log.txt", "made.txt", "weights.pt"]
            again = finish(
                kernel, "torch.save(2, 'weights.pt')", "%%gputask --backend ray\ntorch.load('weights.pt')"
            )
            assert again.result == "2"
        finally:
            kernel.run("os.chdir(start)")

    def test_files_on_a_shared_disk_are_not_copied(self, kernel):
        finish(kernel, "%%gputask save --backend ray\ntorch.save(1, 'shared.pt')")
        assert kernel.look("torch.load('shared.pt'), moved('save')") == (1, [])

    def test_crash_spares_an_earlier_result(self, kernel):
        finish(kernel, "%%gputask --backend ray --device cpu\nearlier = torch.ones(1 << 19)")
        cell = kernel.run("%%gputask --backend ray --device cpu\nearlier.sum()\nos._exit(1)")
        assert "No earlier result was lost" in kernel.until_failed(cell)
        kernel.submit("%gpuwait")
        assert kernel.run("earlier.sum().item()").result == "524288.0"

    def test_cpu_task_sees_no_gpu(self, kernel):
        finish(kernel, "%%gputask plain --backend ray --device cpu\nat = here()")
        node, visible = kernel.look("at")
        assert (kernel.look("gpucells.task('plain').device"), visible) == (f"ray:{node}/cpu", "")

    @pytest.mark.parametrize("option", ["--mem 1GiB", "--mem-limit 1GiB", "--scatter rows"])
    def test_options_for_this_machine_are_refused(self, kernel, option):
        kernel.run("rows = torch.ones(4)")
        cell = kernel.fail(f"%%gputask --backend ray {option}\nn = len(rows)")
        assert re.search(f"{option.split()[0]} .*this machine", cell.error)

    def test_crash_fails_only_its_task(self, kernel):
        cell = kernel.run("%%gputask --backend ray --device cpu\nimport ctypes\nctypes.string_at(0)")
        assert re.match("WorkerDied: This task's worker died on Ray node", kernel.until_failed(cell))
        kernel.submit("%gpuwait")
        assert finish(kernel, "%%gputask --backend ray --device cpu\n6 * 7").result == "42"

    def test_task_that_will_not_stop_loses_its_worker(self, kernel, cluster):
        cell = kernel.run("%%gputask deaf --backend ray --device cpu\nprint(os.getpid())\nstuck()")
        kernel.until_reached()
        kernel.until(lambda: cell.stdout, "the worker's pid")
        kernel.run("%gpucancel deaf")
        assert kernel.outcome("deaf") == "cancelled"
        pid = int(cell.stdout)
        kernel.until(lambda: pid not in [each.pid for each in cluster.processes(ACTOR)], "the worker to end")

    def test_killed_node_fails_its_task_and_names_what_was_lost(self, kernel, cluster):
        make_on_each_node(kernel, cluster)
        cell = kernel.run("%%gputask doomed --backend ray\nfirst = far[0].item()\ngate()")
        kernel.until_reached()
        lost = cluster.other
        cluster.kill_other_node()
        try:
            error = kernel.until_failed(cell)
            assert re.match(f"WorkerDied: This task's worker went down with Ray node {lost}", error)
            assert "Lost with it: `part`" in error
            kernel.submit("%gpuwait")
            assert re.match(f"VariableLost: .*`far` was lost when .*{lost}", kernel.fail("far.sum()").error)
            finish(kernel, "%%gputask --backend ray --map i=range(2) --collect at\nmeet()\nat = here()[0]")
            assert kernel.look("at") == [cluster.head] * 2
            assert kernel.run("near[0].item()").result == str(int(cluster.head, 16))
        finally:
            cluster.replace_other_node()

    def test_unloading_fetches_results_and_gives_everything_back(self, kernel, cluster):
        finish(kernel, "%%gputask --backend ray\nkept = torch.full((1 << 20,), 7)")
        kernel.run("%unload_ext gpucells")
        kernel.until(lambda: not cluster.processes(ACTOR) and cluster.free_gpus() == 4, "Ray to be free")
        assert kernel.look("kept[-1].item()") == 7
        kernel.run("%load_ext gpucells")


def test_actors_end_with_a_killed_kernel(cluster):
    with cluster.kernel() as kernel:
        kernel.run("%%gputask --backend ray\nstuck('for ever')")
        kernel.until_reached("for ever")
        [worker] = cluster.processes(ACTOR)
    worker.wait(60)
    with cluster.kernel() as kernel:
        kernel.until(lambda: cluster.free_gpus() == 4, "the GPU to be given back")


class TestConnecting:
    @pytest.fixture(scope="class")
    @classmethod
    def shared_kernel(cls, cluster):
        with cluster.kernel(RAY_ADDRESS="") as kernel:
            kernel.run("import ray")
            yield kernel

    @pytest.fixture
    def kernel(self, shared_kernel):
        yield shared_kernel
        shared_kernel.submit("%gpuwait")
        shared_kernel.run("ray.shutdown()\nos.environ['RAY_ADDRESS'] = ''")

    @pytest.mark.parametrize(
        ("address", "message"),
        [("", "never starts one"), ("local", "never starts one"), ("127.0.0.1:1", "Could not connect")],
    )
    def test_no_cluster_is_started(self, kernel, cluster, address, message):
        kernel.run(f"os.environ['RAY_ADDRESS'] = {address!r}")
        assert message in kernel.fail("%%gputask --backend ray\nn = 1").error
        assert not kernel.look("ray.is_initialized()")
        assert len(cluster.processes("gcs_server ")) == 1

    def test_it_follows_the_users_own_connection(self, kernel, cluster):
        connect = f"ray.init({cluster.address!r});"
        kernel.run(connect)
        finish(kernel, "%%gputask --backend ray\nfirst = os.getpid()")
        kernel.run("ray.shutdown()")
        kernel.until(lambda: not cluster.processes(ACTOR), "the worker to end")
        assert "never starts one" in kernel.fail("%%gputask --backend ray\nn = 1").error
        kernel.run(connect)
        finish(kernel, "%%gputask --backend ray\nsecond = os.getpid()")
        assert kernel.look("first != second")

    def test_gpus_of_other_jobs_are_left_alone(self, kernel, cluster):
        kernel.until(lambda: cluster.free_gpus() == 4, "the GPUs of earlier tests")
        kernel.run(f"ray.init({cluster.address!r})\ntaken = ray.util.placement_group([{{'GPU': 1}}] * 3)")
        kernel.until(lambda: cluster.free_gpus() == 1, "the other job's GPUs")
        finish(kernel, "%%gputask --backend ray --gpus 1 --map i=range(3) --collect pid\npid = os.getpid()")
        assert kernel.look("len(set(pid))") == 1

    @pytest.mark.parametrize(
        ("source", "found"),
        [("__version__ = '0.0.1'", "has gpucells 0.0.1"), ("raise ModuleNotFoundError", "lacks gpucells")],
    )
    def test_node_with_another_gpucells_says_what_to_install(self, kernel, cluster, tmp_path, source, found):
        (tmp_path / "gpucells.py").write_text(source)
        environment = {"env_vars": {"PYTHONPATH": str(tmp_path)}}
        kernel.run(f"ray.init({cluster.address!r}, runtime_env={environment!r});")
        error = kernel.until_failed(kernel.run("%%gputask --backend ray\nn = 1"))
        assert re.search(
            f"Ray node .* {found}; install gpucells=={kernel.look('gpucells.__version__')}", error
        )


def test_missing_ray_names_the_extra(fresh_kernel):
    fresh_kernel.run("import sys\nsys.modules['ray'] = None")
    assert "pip install 'gpucells[ray]'" in fresh_kernel.fail("%%gputask --backend ray\nn = 1").error
