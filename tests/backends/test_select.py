"""Choosing a device, against a stand-in for NVIDIA's driver library."""

import shutil
import subprocess
import sys

import pytest

from qconvert.backends import devices, select
from qconvert.backends.cpu.backend import CpuBackend
from qconvert.backends.cuda import driver, probe
from qconvert.backends.reference_backend import ReferenceBackend
from qconvert.errors import InputError, ResourceError

HUGE = 10**13
# With the prototypes of cuda.h, so that the calls through ctypes are real ones.
LIBRARY = """
#include <stdio.h>
#include <stdlib.h>
static const int capabilities[] = {80, 89, 100, 75};
int cuInit(unsigned flags) { return atoi(getenv("FAKE_STATUS")); }
int cuDeviceGetCount(int *count) { *count = atoi(getenv("FAKE_GPUS")); return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal + 10; return 0; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "Card %d", device - 10); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (size_t)80 << 30; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
    *value = which == 75 ? capabilities[device - 10] / 10 : capabilities[device - 10] % 10;
    return which != 75 && which != 76;
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    path = tmp_path_factory.mktemp("driver") / "driver.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=LIBRARY, text=True, check=True)
    return str(path)


@pytest.fixture
def machine(library, monkeypatch):
    """Sets a machine up, and returns the list of GPUs that get probed."""

    def set_up(gpus, broken=(), status=0, cores=16):
        probed = []
        monkeypatch.setattr(driver, "_LIBRARY", library)
        monkeypatch.setenv("FAKE_GPUS", str(gpus))
        monkeypatch.setenv("FAKE_STATUS", str(status or (0 if gpus else 100)))
        monkeypatch.setattr(select, "usable_cores", lambda: cores)
        monkeypatch.setattr(
            probe, "failure", lambda i, *_: probed.append(i) or (f"cuda:{i} is bad" if i in broken else None)
        )
        return probed

    return set_up


def test_finding_no_gpu_imports_neither_torch_nor_numpy():
    script = (
        "import sys; from qconvert.backends import devices, select; select.driver._LIBRARY = 'no-such-library.so'\n"
        f"chosen = select.choose('auto', None, {HUGE})\n"
        "print(chosen.name, chosen.reason, len(devices.describe()), {'torch', 'numba', 'numpy'} & set(sys.modules))"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stdout == "cpu no CUDA device was found 1 set()\n"


@pytest.mark.parametrize(
    ("asked", "name", "threads"),
    [("cuda", "cuda:0,1,2", 16), ("cuda:1", "cuda:1", 16), (" CUDA:2, 0", "cuda:2,0", 16), ("auto", "cuda:0,1,2", 16)],
)
def test_the_gpus_asked_for_are_probed_and_used(machine, asked, name, threads):
    probed = machine(gpus=3)
    chosen = select.choose(asked, None, HUGE)
    assert (chosen.name, chosen.threads) == (name, threads)
    assert name == "cuda:" + ",".join(map(str, probed))


def test_every_gpu_named_gets_a_worker(machine):
    machine(gpus=4, cores=2)
    assert select.choose("cuda", None, 0).threads == 8
    assert select.choose("cuda", 2, 0).name == "cuda:0,1"


def test_workers_take_the_gpus_in_turn(monkeypatch):
    card = pytest.importorskip("qconvert.backends.cuda.card")
    opened = []
    monkeypatch.setattr(card.Card, "__init__", lambda _, index: opened.append(index))
    for worker in range(5):
        select.Device("cuda:10,2", "", 5).backend(worker)
    assert opened == [10, 2, 10, 2, 10]


def test_auto_leaves_cuda_alone_for_a_small_job(machine):
    probed = machine(gpus=1, cores=4)
    least = 4 * select.AUTO_CUDA_BYTES_PER_THREAD
    chosen = select.choose("auto", None, least - 1)
    assert (chosen.name, chosen.threads, probed) == ("cpu", 4, [])
    assert "too small to repay starting CUDA" in chosen.reason
    assert select.choose("auto", None, least).name == "cuda:0"


@pytest.mark.parametrize(
    ("gigabytes", "tensors", "search", "name"),
    [(15, 300, False, "cpu"), (140, 700, False, "cuda:0"), (15, 300, True, "cuda:0"), (60, 18000, False, "cpu")],
)
def test_auto_weighs_the_rule_and_the_size_of_tensors(machine, gigabytes, tensors, search, name):
    machine(gpus=1)
    assert select.choose("auto", None, select.workload(gigabytes * 10**9, tensors, search)).name == name


def test_auto_passes_over_gpus_that_fail_and_says_so(machine):
    machine(gpus=3, broken=[1])
    chosen = select.choose("auto", None, HUGE)
    assert (chosen.name, chosen.reason) == ("cuda:0,2", "cuda:0,2 passed the parity probe; cuda:1 is bad")


@pytest.mark.parametrize(
    ("setup", "why"),
    [
        ({"gpus": 0}, "no CUDA device was found"),
        ({"gpus": 1, "status": 803}, "CUDA error 803"),
        ({"gpus": 1, "broken": [0]}, "cuda:0 is bad"),
    ],
)
def test_without_a_working_gpu_auto_takes_the_cpu_and_cuda_is_an_error(machine, setup, why):
    machine(**setup)
    chosen = select.choose("auto", None, HUGE)
    assert chosen.name == "cpu"
    assert why in chosen.reason
    with pytest.raises(ResourceError, match=f"{why}.*--device cpu"):
        select.choose("cuda", None, HUGE)


def test_a_gpu_that_is_not_there_is_named(machine):
    machine(gpus=2)
    with pytest.raises(ResourceError, match=r"no cuda:2\. Choose from cuda:0,1"):
        select.choose("cuda:0,2", None, 0)


@pytest.mark.parametrize("name", ["", "gpu", "cuda:", "cuda0", "cuda:-1", "cuda:0,", "cuda:0,0", "cuda:²", "cpu:0"])
def test_bad_syntax_is_the_users_to_mend(name):
    with pytest.raises(InputError, match="device"):
        select.choose(name, None, 0)


@pytest.mark.parametrize("threads", [0, -1, select.MAX_THREADS + 1])
def test_a_bad_thread_count_is_refused(threads):
    with pytest.raises(InputError, match="--threads"):
        select.choose("cpu", threads, 0)


def test_default_threads_are_capped_and_asked_for_ones_are_not(monkeypatch):
    monkeypatch.setattr(select, "usable_cores", lambda: 192)
    assert select.choose("cpu", None, 0).threads == select.DEFAULT_CPU_THREADS
    assert select.choose("cpu", 100, 0).threads == 100


@pytest.mark.parametrize(("name", "kind"), [("cpu", CpuBackend), ("reference", ReferenceBackend)])
def test_a_device_makes_its_own_kind_of_backend(name, kind):
    assert isinstance(select.choose(name, 1, 0).backend(0), kind)


def test_devices_tell_advertised_formats_from_confirmed_ones(machine, monkeypatch):
    machine(gpus=4, broken=[3])
    monkeypatch.setattr(probe, "multiplies", lambda device, format: format != "fp4")
    cpu, *gpus = devices.describe()
    assert (cpu["device"], cpu["usable"], cpu["compute_capability"]) == ("cpu", True, None)
    assert cpu.keys() == gpus[0].keys()
    assert (gpus[1]["device"], gpus[1]["name"], gpus[1]["memory_bytes"]) == ("cuda:1", "Card 1", 80 << 30)
    assert [(row["compute_capability"], row["advertised"], row["confirmed"], row["usable"]) for row in gpus] == [
        ("8.0", ["bf16"], ["bf16"], True),
        ("8.9", ["bf16", "fp8"], ["bf16", "fp8"], True),
        ("10.0", ["bf16", "fp8", "fp4"], ["bf16", "fp8"], True),
        ("7.5", [], [], False),
    ]
    assert gpus[3]["note"] == "cuda:3 is bad"


def test_devices_explain_a_broken_driver(machine):
    machine(gpus=1, status=803)
    (cpu,) = devices.describe()
    assert "CUDA error 803" in cpu["note"]
