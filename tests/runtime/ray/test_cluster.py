"""On a real Ray cluster of two nodes, which keeps to the loopback interface."""

import json
import os
import re
import secrets
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

import qconvert
from qconvert import InputError, ResourceError
from qconvert.io.origin import Folder
from qconvert.pipeline import read
from qconvert.plan.verification import plan_verify
from qconvert.runtime.ray import node
from qconvert.runtime.ray.cluster import connect
from qconvert.runtime.ray.session import LOCAL_SETTINGS, environment, no_dashboard
from tests.checkpoints import DOWN, codes_of, contents, editing, normal, save_folder, shard_bytes
from tests.stand_in_hub import REPO, TOKEN, serving

with environment(LOCAL_SETTINGS):
    ray = pytest.importorskip("ray")
SHARDS = [f"model-0000{number}-of-00004.safetensors" for number in range(1, 5)]


@pytest.fixture(scope="module", autouse=True)
def own_token():
    """Or else Ray would write one to the home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        patch.delenv("RAY_ADDRESS", raising=False)
        yield


@pytest.fixture(scope="module", autouse=True)
def no_way_out():
    """Should a release of Ray send a request after all, it ends at this proxy and fails the tests."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url, direct = f"http://127.0.0.1:{proxy.getsockname()[1]}", "127.0.0.1,localhost"
        with environment({"http_proxy": url, "https_proxy": url, "no_proxy": direct}):
            yield
        assert not select.select([proxy], [], [], 0)[0]


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shards = [{f"model.layers.{n}.mlp.down_proj.weight": normal(128, 256, seed=n)} for n in range(4)]
    return save_folder(tmp_path / "source", shards)


def convert(source, output="out", **options):
    return qconvert.quantize(source, "fp8-block128", output=output, **options)


def test_without_the_extra_the_way_out_is_named(source, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"qconvert\[ray\]"):
        convert(source, ray="local")


@pytest.mark.parametrize("options", [{"ray": "head"}, {"ray": ""}, {"device": "cuda:0"}, {"threads": 0}])
def test_bad_options_are_refused_before_ray_starts(source, monkeypatch, options):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    with pytest.raises(InputError):
        convert(source, **{"ray": "local", **options})


def test_an_address_with_no_cluster_is_reported(source):
    with socket.socket() as deaf, pytest.raises(ResourceError, match="no cluster answers"):  # noqa: PT012
        deaf.bind(("127.0.0.1", 0))
        qconvert.verify(source, ray=f"127.0.0.1:{deaf.getsockname()[1]}")


def test_a_node_with_another_copy_of_the_source_or_of_qconvert_is_told_apart(source):
    files = node.local_files(Folder(source), SHARDS)
    assert "has qconvert" in node.find_problem(node.Expected("0.0", files, None))
    expected = node.Expected(node.version("qconvert"), files, None)
    assert node.find_problem(expected) is None
    os.utime(source / SHARDS[2], (0, 0))
    assert f"has another file at {source / SHARDS[2]}" in node.find_problem(expected)


LOCAL_PROGRAM = """
import os, signal, ray, psutil, qconvert
signal.signal(signal.SIGTERM, signal.default_int_handler)
def look(*_):
    assert [each["NodeManagerAddress"] for each in ray.nodes()] == ["127.0.0.1"]
    assert not ray.get_runtime_context().runtime_env
    family = [psutil.Process(), *psutil.Process().children(True)]
    words = [os.path.basename(word) for each in family for word in each.cmdline()]
    assert "gcs_server" in words and "dashboard.py" not in words
    ends = [end for each in family for link in each.net_connections() for end in (link.laddr, link.raddr) if end]
    assert {end.ip.removeprefix("::ffff:") for end in ends} == {"127.0.0.1"}
    assert signal.getsignal(signal.SIGTERM) is signal.default_int_handler
    print("looked")
assert qconvert.quantize(".", "fp8-block128", output="../out", ray="local", progress=look)["passed"]
assert not ray.is_initialized() and not psutil.Process().children()
assert "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in os.environ
"""


def test_a_program_under_uv_run_that_has_imported_ray_gets_a_local_one_on_the_loopback(source):
    # Ray knows uv by the command line of an ancestor, so Python plays it, with a script named `run`.
    Path("pyproject.toml").touch()
    (source / "run").write_text(f"import subprocess; subprocess.check_call({[sys.executable, '-c', LOCAL_PROGRAM]})")
    (uv := Path("uv").absolute()).symlink_to(sys.executable)
    done = subprocess.run([uv, "run"], cwd=source, capture_output=True, text=True)
    assert done.returncode == 0 and "looked" in done.stdout and "occupied" not in done.stderr, done.stderr


def test_a_local_ray_ends_with_a_program_that_is_killed():
    import psutil

    program = (
        "from qconvert.runtime.ray.cluster import connect\nwith connect('local', 'auto', None): input('joined\\n')"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"joined\n"
        family = psutil.Process(process.pid).children(recursive=True)
        assert "raylet" in [each.name() for each in family]
        process.send_signal(signal.SIGKILL)

    def ended(each):
        with suppress(psutil.NoSuchProcess):
            return each.status() == psutil.STATUS_ZOMBIE
        return True

    eventually(lambda: all(map(ended, family)))


def test_a_local_ray_that_cannot_start_says_why(source, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(source / SHARDS[0]))
    with pytest.raises(ResourceError, match=r"--ray local: .*Not a directory"):
        convert(source, ray="local")


def test_only_the_public_part_of_ray_is_used():
    for file in Path(qconvert.__file__).parent.rglob("*.py"):
        # The probe runs in an engine's process, where it patches that engine and never meets Ray.
        forbidden = r"\bray\b" if file.parent.name == "probe" else r"\bray\._|unittest"
        assert not re.search(forbidden, file.read_text()), file


class TestTwoNodes:
    @pytest.fixture(scope="class")
    @staticmethod
    def address(tmp_path_factory):
        from ray.cluster_utils import Cluster

        # Tasks get their endpoint from the driver; the nodes' own settings lead to a hub that holds nothing.
        with environment(LOCAL_SETTINGS), no_dashboard() as options, serving(tmp_path_factory.mktemp("node")):
            cluster = Cluster()
            try:
                cluster.add_node(node_ip_address="127.0.0.1", no_monitor=True, **options)
                cluster.add_node(node_ip_address="127.0.0.1", num_gpus=2)  # Ray takes our word for them
                ray.init(cluster.address, log_to_driver=False)
                yield cluster.address
            finally:
                ray.shutdown()
                cluster.shutdown()

    @pytest.fixture
    def hub(self, source, tmp_path):
        with serving(tmp_path / "home") as hub:
            hub.add(source)
            yield hub

    def test_every_verb_gives_what_one_machine_gives(self, address, source, monkeypatch):
        monkeypatch.setattr("qconvert.plan.verification.BATCH_BYTES", 1)
        steps = []
        record = convert(source, ray=address, progress=lambda *step: steps.append(step))
        assert record["run"]["device_reason"] == "Ray tasks on 2 nodes"
        assert steps == sorted(steps) and len(steps) > 2 and steps[-1][0] == steps[-1][1]
        convert(source, "local")
        assert contents(Path("out")) == contents(Path("local"))
        qconvert.dequantize("out", output="dense", ray=address)
        qconvert.dequantize("out", output="dense-local")
        assert contents(Path("dense")) == contents(Path("dense-local"))
        with editing(Path("out")) as tensors:
            tensors[f"{DOWN}.weight_scale"] *= 2
        spread, alone = qconvert.verify("out", source, ray=address), qconvert.verify("out", source)
        assert codes_of(spread) and spread | {"run": None} == alone | {"run": None}

    def test_one_machine_resumes_from_the_receipts_of_the_nodes(self, address, source):
        assert not convert(source, ray=address, max_error=1e-6)["passed"]
        assert convert(source)["run"]["resumed_files"] == 4

    def test_a_killed_worker_costs_only_its_shard(self, address, source, hub, monkeypatch):
        monkeypatch.setenv("HF_TOKEN", TOKEN)  # which the nodes do not have
        hub.repos[REPO].gated = True
        killed = []

        def kill_the_writer(request, reply):
            if reply.served and reply.served[0] == SHARDS[2] and reply.served[1] > 8 and not killed:
                killed.append(writer_of(SHARDS[2]))
                killed[0].kill()

        hub.fault = kill_the_writer
        assert convert(REPO, ray=address)["passed"]
        assert killed and [max(hub.fetched(file)) for file in SHARDS] == [1, 1, 2, 1]
        convert(source, "local")
        assert shard_bytes(Path("out")) == shard_bytes(Path("local"))

    def test_progress_advances_inside_a_shard(self, address, hub, monkeypatch):
        monkeypatch.setattr("qconvert.plan.schedule.BATCH_BYTES", 1)

        def hold_the_last_wave(request, reply):
            if reply.served and reply.served[0] == SHARDS[3] and reply.served[1] > 8:
                eventually(lambda: any(steps))

        hub.fault, steps = hold_the_last_wave, []
        record = convert(REPO, ray=address, max_shard_size="1GB", progress=lambda done, _: steps.append(done))
        assert record["summary"]["files"] == 1 and 0 < steps[1] < steps[-1]

    def test_a_node_that_cannot_see_the_files_is_reported_before_work(self, address, source, monkeypatch):
        # The nodes share this disk, so a path is made the driver's own by going through its working folder.
        private = Path("/proc/self/cwd")
        with connect(address, "cpu", None) as cluster, pytest.raises(ResourceError) as caught:
            cluster.run_jobs([], Folder(source), private / source.name, None)
        assert str(caught.value).count("cannot see the output folder") == 2
        monkeypatch.setattr(node, "local_files", lambda *_: {private / "source" / SHARDS[0]: (0, 0)})
        with pytest.raises(ResourceError, match=rf"The Ray node 127.0.0.1 \(\w+\) cannot read .*{SHARDS[0]}"):
            convert(source, ray=address)
        assert os.listdir() == ["source"]

    def test_a_cluster_with_no_node_left_for_a_task_is_given_up_on(self, address, source, monkeypatch):
        monkeypatch.setattr("qconvert.runtime.ray.cluster.VACANT_SECONDS", 0)
        rounds, _ = plan_verify(read(source, {})[0], None)
        with connect(address, "cpu", None) as cluster, pytest.raises(ResourceError, match="no node to run tasks on"):
            replace(cluster, cpus=2, nodes=[cluster.nodes[0] | {"Resources": {"CPU": 2}}]).run_checks(
                rounds, Folder(source), None, None
            )

    def test_gpus_and_the_cluster_must_be_the_ones_asked_for(self, address, source, monkeypatch):
        plain = [each for each in ray.nodes() if "GPU" not in each["Resources"]]
        monkeypatch.setattr(ray, "nodes", lambda: plain)
        with pytest.raises(ResourceError, match="no node has a CPU and a GPU"):
            convert(source, ray=address, device="cuda")
        with pytest.raises(InputError, match="joined a Ray cluster already"):
            convert(source, ray="local")

    def test_a_task_uses_the_card_that_ray_assigned(self, address):
        def cards(*_):
            """Like CUDA, a process keeps the cards that it saw first."""
            used = vars(sys).setdefault("first_cards", os.environ["CUDA_VISIBLE_DEVICES"])
            return [(used, *map(str, ray.get_gpu_ids()))]

        def task():
            expected = node.Expected(node.version("qconvert"), {}, None)
            return cluster._run_tasks(cards, (), [None], [1], expected, None)[0]

        with connect(address, "cuda", None) as cluster:
            taken = ray.util.placement_group([{"GPU": 1}])
            assert taken.wait(60)
            first = task()
            ray.util.remove_placement_group(taken)
            eventually(lambda: ray.available_resources().get("GPU") == 2)
            assert {first, task()} == {("0", "0"), ("1", "1")}

    def test_a_gpu_task_takes_several_shards(self, address, source, monkeypatch):
        with connect(address, "cuda", None) as cluster:
            assert [len(run) for run in cluster._divide(range(20), 1)] == [8, 8, 4]
        monkeypatch.setattr(type(cluster), "_divide", lambda _, jobs, most_per_task: [jobs[:3], jobs[3:]])
        convert(source, ray=address)
        convert(source, "local")
        assert contents(Path("out")) == contents(Path("local"))

    def test_bad_input_comes_back_as_itself_and_is_not_retried(self, address, source, hub):
        with editing(source) as tensors:
            tensors[f"{DOWN}.weight"][3, 5] = float("nan")
        hub.add(source)
        with pytest.raises(InputError) as spread:
            convert(REPO, ray=address)
        assert max(hub.fetched(SHARDS[0])) == 1 and os.listdir() == ["source"]
        with pytest.raises(InputError) as alone:
            convert(source)
        assert (type(spread.value), str(spread.value)) == (type(alone.value), str(alone.value))

    def test_ctrl_c_ends_the_tasks_and_the_command_resumes_with_clean_json(self, address, source, hub):
        def stall(request, reply):
            if reply.served and reply.served[0] == SHARDS[3] and reply.served[1] > 8:
                hub.release.wait()

        def interrupt(done, total):
            if 4 * done >= 3 * total:
                writers.append(writer_of(SHARDS[3]))
                eventually(lambda: len(list(Path().glob(".out*/parts/*.receipt"))) == 3)
                raise KeyboardInterrupt

        hub.fault, writers = stall, []
        with pytest.raises(KeyboardInterrupt):
            convert(REPO, ray=address, progress=interrupt)
        eventually(lambda: not writers[0].is_running())
        hub.fault = lambda *_: None
        command = ["quantize", REPO, "--scheme", "fp8-block128", "-o", "out", "--ray", address, "--json"]
        result = subprocess.run([sys.executable, "-m", "qconvert", *command], capture_output=True, check=True)
        assert json.loads(result.stdout)["run"]["resumed_files"] == 3


def eventually(condition):
    for _ in range(6000):
        if found := condition():
            return found
        time.sleep(0.01)
    return pytest.fail("it never happened")


def writer_of(shard):
    """The worker of this test's cluster that has a shard open."""
    import psutil  # Ray brings it

    part = str(Path(f".out.qconvert-partial/parts/{shard}.part").resolve())

    def find():
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if any(file.path == part for file in child.open_files()):
                    return child
        return None

    return eventually(find)
