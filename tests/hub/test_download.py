import os
import pickle
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import HfApi, constants

import qconvert
from qconvert import InputError, ResourceError
from qconvert.hub import byte_ranges, http_requests
from qconvert.hub.download import open_repository
from tests.adapters import save_adapter
from tests.checkpoints import INDEX, TINY_LLAMA, contents, editing, normal, save_folder, shard_bytes
from tests.stand_in_hub import REPO, TOKEN, WAYS, Reply, is_large, refusal, serving
from tests.sweeps import sample

FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))


@pytest.fixture
def hub(tmp_path, model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path / "home") as hub:
        hub.add(model)
        yield hub


def convert(source=REPO, output="out", scheme="fp8-block128", **options):
    return qconvert.quantize(source, scheme, output=output, **options)


def assert_as_local(model, scheme="fp8-block128", **options):
    convert(model, "local", scheme, **options)
    assert shard_bytes(Path("out")) == shard_bytes(Path("local"))


def header_size(data):
    return 8 + int.from_bytes(data[:8], "little")


def is_weights(request, reply):
    """An answer with tensor data in it, not a header."""
    return reply.served and is_large(reply.served[0]) and reply.served[1] > 8


def cache(**options):
    return Path(HfApi().snapshot_download(REPO, **options))


def test_a_conversion_fetches_each_byte_once_and_equals_a_local_one(hub, monkeypatch):
    monkeypatch.setattr("qconvert.plan.schedule.BATCH_BYTES", 1)
    monkeypatch.setattr(byte_ranges, "PIECE_BYTES", 20_000)
    record = qconvert.quantize(REPO, "nvfp4")
    assert record["source"]["revision"] == hub.repos[REPO].refs["main"]
    assert all(set(hub.fetched(file)) == {1} for file in hub.repos[REPO].files)
    assert sorted(os.listdir()) == ["model", "model-nvfp4"]
    convert(cache(), "local", "nvfp4")
    assert contents(Path("model-nvfp4")) == contents(Path("local"))


def test_norms_that_guide_a_search_in_several_waves_are_fetched_once(hub, monkeypatch, tmp_path):
    monkeypatch.setattr("qconvert.plan.schedule.BATCH_BYTES", 1)
    tensors = {f"model.layers.0.self_attn.{n}_proj.weight": normal(64, 256, seed=i) for i, n in enumerate("qkv")}
    guided = save_folder(tmp_path / "guided", [tensors | {"model.layers.0.input_layernorm.weight": normal(256)}])
    hub.add(guided)
    convert(scheme="mxfp4", scale_rule="search")
    assert set(hub.fetched("model.safetensors")) == {1}
    assert_as_local(guided, "mxfp4", scale_rule="search")


@pytest.mark.parametrize("verb", [lambda: qconvert.inspect(REPO), lambda: convert(dry_run=True)])
def test_inspect_and_a_dry_run_fetch_only_headers(hub, verb):
    assert verb()["summary"]["tensors"] == 9
    for file in (FIRST, SECOND):
        counts, size = hub.fetched(file), header_size(hub.repos[REPO].files[file])
        assert (set(counts[:size]), set(counts[size:])) == ({1}, {0})
    assert {name for name, *_ in hub.served} == {FIRST, SECOND, INDEX, "config.json"}
    assert Counter(request.storage for request in hub.requests) == {False: 6, True: 4}


def test_every_verb_reads_a_checkpoint_with_one_request_for_all_its_descriptors(hub, tmp_path):
    layers = {f"model.layers.{n}.mlp.down_proj.weight": normal(256, 128, seed=n) for n in range(20)}
    dense = save_folder(tmp_path / "dense", [layers])
    convert(dense, "packed", "fp8-tensor", layout="comfyui")
    with editing(tmp_path / "packed"):
        pass  # the library's own writer puts tensors of one dtype side by side
    hub.add(dense, "org/dense")
    hub.add(tmp_path / "packed")
    qconvert.inspect(REPO)
    assert sum(request.storage for request in hub.requests) == 3
    hub.served.clear()
    qconvert.dequantize(REPO, output="out")
    assert set(hub.fetched("model.safetensors")) == {1}
    qconvert.dequantize("packed", output="local")
    assert shard_bytes(Path("out")) == shard_bytes(Path("local"))
    assert qconvert.verify(REPO, "org/dense")["tensors"] == qconvert.verify("packed", dense)["tensors"]
    assert qconvert.inspect(REPO, stats=True)["tensors"] == qconvert.inspect("packed", stats=True)["tensors"]


def test_a_revision_is_held_to_one_commit_though_its_branch_moves(hub, model):
    repo = hub.repos[REPO]
    pinned = repo.commit(repo.files, "refs/pr/1")
    repo.commit({})

    def move(request, reply):
        if "/revision/" in request.path:
            repo.commit({}, "refs/pr/1")

    hub.fault = move
    assert convert(revision="refs/pr/1")["source"]["revision"] == pinned
    assert_as_local(model)


def test_the_token_reaches_the_hub_and_not_the_host_that_it_redirects_to(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.repos[REPO].gated = True
    convert()
    assert {(request.storage, request.token) for request in hub.requests} == {(False, TOKEN), (True, None)}


@pytest.mark.parametrize("seed", range(3))
def test_a_shard_is_resolved_once_however_it_is_cut(hub, model, monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr("qconvert.plan.schedule.BATCH_BYTES", chance.choice([1, 100_000, 1 << 30]))
    monkeypatch.setattr(byte_ranges, "PIECE_BYTES", chance.randint(5_000, 20_000))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", bool(seed))
    convert(scheme="nvfp4")
    assert [hub.resolves(FIRST), hub.resolves(SECOND)] == [1, 1] and len(hub.served) > 20
    assert_as_local(model, "nvfp4")
    hub.add(Path("out"), "org/converted")
    hub.requests.clear()
    assert qconvert.verify("org/converted", REPO)["passed"]
    assert [hub.resolves(FIRST), hub.resolves(SECOND)] == [2, 2]


def test_an_expired_redirect_is_renewed_once_for_all_connections(hub, model, monkeypatch):
    monkeypatch.setattr(byte_ranges, "PIECE_BYTES", 20_000)
    convert(progress=lambda done, _: setattr(hub, "signature", 1))
    assert [hub.resolves(FIRST), hub.resolves(SECOND)] == [2, 2]
    assert_as_local(model)


@pytest.fixture
def deep(hub, tmp_path, monkeypatch):
    """Two shards of six layers each. A layer takes several batches, and only a gap of a norm or two is read past."""
    parts = [*(f"self_attn.{name}_proj" for name in "qkvo"), *(f"mlp.{name}_proj" for name in ("gate", "up", "down"))]
    shapes = dict.fromkeys(parts, (128, 128)) | dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (128,))
    shards = [
        {f"model.layers.{n}.{part}.weight": normal(*shape, seed=n) for n in layers for part, shape in shapes.items()}
        for layers in (range(6), range(6, 12))
    ]
    hub.add(save_folder(tmp_path / "deep", shards))
    for module in ("schedule", "verification"):
        monkeypatch.setattr(f"qconvert.plan.{module}.BATCH_BYTES", 70_000)
    monkeypatch.setattr(byte_ranges, "PIECE_BYTES", 8_000)
    monkeypatch.setattr(byte_ranges, "GAP_BYTES", 600)
    return tmp_path / "deep"


@sample(3)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("scheme", ["fp8-block128", "nvfp4"])
def test_every_verb_resolves_a_shard_a_few_times_however_it_is_served(hub, deep, way, scheme):
    def resolves(verb, *arguments, **options):
        hub.requests.clear()
        assert verb(*arguments, **options)["passed"]
        return max(hub.resolves(FIRST), hub.resolves(SECOND))

    hub.serves = way
    counts = [resolves(convert, scheme=scheme)]
    assert set(hub.fetched(FIRST) + hub.fetched(SECOND)) == {1}
    assert_as_local(deep, scheme)
    hub.add(Path("out"), "org/converted")
    counts.append(resolves(qconvert.dequantize, "org/converted", output="back"))
    qconvert.dequantize("out", output="local-back")
    assert shard_bytes(Path("back")) == shard_bytes(Path("local-back"))
    counts += [resolves(qconvert.verify, "org/converted"), resolves(qconvert.verify, "org/converted", deep)]
    # One to locate the shard, two for its header, and one for each part that is read in order: weights, and scales.
    assert counts == ([1, 1, 1, 1] if way == "any range" else [4, 5, 5, 5])
    # Checks follow the checkpoint, which holds its norms together. The source has them apart, two in each layer.
    assert resolves(qconvert.verify, "out", REPO) <= (1 if way == "any range" else 4 + 2 * 6)


@sample(1)
@pytest.mark.parametrize("way", WAYS[1:])
def test_a_long_response_that_is_dropped_costs_one_more_resolve_and_no_wait(hub, deep, way, caplog):
    def drop(request, reply):
        return replace(reply, cut=500_000) if reply.served and len(reply.body) > 500_000 else None

    hub.serves, hub.fault = way, drop
    convert()
    assert [hub.resolves(FIRST), hub.resolves(SECOND)] == [6, 6] and not caplog.messages
    assert set(hub.fetched(FIRST) + hub.fetched(SECOND)) == {1}
    assert_as_local(deep)


def test_another_machine_is_told_how_shards_are_served(hub):
    origin = pickle.loads(pickle.dumps(open_repository(REPO, "", None).origin))
    assert origin.signed == {FIRST: True, SECOND: True}


def test_storage_that_refuses_everything_is_given_up_on(hub):
    hub.refuse = lambda request: Reply(403) if request.storage and request.span[0] > 8 else None
    with pytest.raises(ResourceError, match="HTTP 403"):
        convert()


@pytest.mark.parametrize("headers", [{"Retry-After": "40"}, {"RateLimit": '"resolvers";r=0;t=40'}])
def test_the_wait_that_the_server_asks_for_is_kept_and_shown_without_the_url(hub, monkeypatch, caplog, headers):
    waits, failures = [], [Reply(429, headers=headers)]
    monkeypatch.setattr(time, "sleep", waits.append)
    hub.refuse = lambda request: failures.pop() if failures and request.path.endswith(FIRST) else None
    qconvert.inspect(REPO)
    assert waits == [41] and caplog.messages == ["The Hub: HTTP 429 Too Many Requests. Trying again in 41 s."]


@pytest.mark.parametrize("step", ["/revision/", "/tree/", FIRST])
def test_a_server_that_stalls_is_not_waited_for(hub, monkeypatch, step):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    hub.refuse = lambda request: Reply(cut=-1) if step in request.path and hub.release.wait() else None
    with pytest.raises(ResourceError, match="timed out"):
        qconvert.inspect(REPO)


def test_cached_files_are_not_fetched_even_from_a_later_commit(hub, model):
    cache(allow_patterns=[FIRST, "*.json"])
    hub.repos[REPO].commit(hub.repos[REPO].files)
    hub.served.clear()
    convert()
    assert {name for name, *_ in hub.served} == {SECOND}
    assert_as_local(model)


def test_offline_the_cache_alone_is_read(hub, model, monkeypatch):
    cache()
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    record = qconvert.quantize(REPO, "fp8-block128", output="out")
    assert (record["findings"], record["source"]["revision"]) == ([], hub.repos[REPO].refs["main"])
    with pytest.raises(InputError, match=r"org/other is not a local path, and HF_HUB_OFFLINE is set"):
        qconvert.inspect("org/other")
    assert not hub.requests
    assert_as_local(model)


def test_offline_a_side_file_that_the_cache_lacks_is_named(hub, monkeypatch):
    cache(ignore_patterns="tokenizer.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (finding,) = convert()["findings"]
    assert finding["code"] == "cached-copy" and "lacks tokenizer.json" in finding["problem"]


def test_when_the_hub_is_down_a_whole_cached_model_is_used_with_a_warning(hub):
    snapshot = cache()
    hub.refuse = lambda _: Reply(503)
    (finding,) = convert()["findings"]
    assert finding["code"] == "cached-copy" and "503" in finding["problem"]
    (snapshot / SECOND).unlink()
    with pytest.raises(ResourceError, match="503"):
        qconvert.verify(REPO)


def test_a_local_path_wins_and_does_not_import_the_library(hub, model):
    shutil.copytree(model, REPO)
    program = f"import qconvert, sys; qconvert.inspect({REPO!r}); sys.exit('huggingface_hub' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert not hub.requests


@pytest.mark.parametrize("path", ["./org/model", "org/model/", "org/a.safetensors", "model/b/c", "modl", Path(REPO)])
def test_what_cannot_be_a_hub_id_is_never_looked_up(hub, path):
    with pytest.raises(InputError, match="does not exist"):
        qconvert.inspect(path)
    assert not hub.requests


@pytest.mark.parametrize(("path", "error"), [("model/typo", InputError), ("typo/model", ResourceError)])
def test_with_no_network_a_mistyped_path_is_named_without_retrying(hub, monkeypatch, path, error):
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waited"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(error, match=f"{path} (does not exist in model/|is not a local path)"):
            qconvert.inspect(path)


def test_a_missing_or_gated_model_is_explained(hub):
    with pytest.raises(InputError, match=r"org/absent is neither a local path nor a model on the Hub"):
        convert("org/absent")
    with pytest.raises(InputError, match=r"org/model at 'v9': there is no such revision"):
        convert(revision="v9")
    hub.repos[REPO].gated = True
    with pytest.raises(InputError, match=r"org/model is gated\. Ask for access .* HF_TOKEN"):
        convert()
    assert os.listdir() == ["model"]


def test_a_page_in_place_of_the_api_is_a_network_failure(hub):
    hub.refuse = lambda _: Reply(200, b"<html>Sign in to the guest network</html>")
    with pytest.raises(ResourceError, match="does not answer as the Hub does"):
        convert()


@pytest.mark.parametrize("file", ["../escaped.txt", "/escaped.txt", "a/../../escaped.txt", "..\\escaped", "a\0b"])
def test_a_listed_name_cannot_lead_outside_the_output(hub, file):
    hub.repos[REPO].commit(hub.repos[REPO].files | {file: b"text"})
    with pytest.raises(InputError, match="not a plain path"):
        convert()
    assert os.listdir() == ["model"]


def test_odd_and_empty_side_files_are_copied(hub):
    sides = {"docs/a b#1?%.md": b"text", "empty.txt": b"", "é.txt": b"x"}
    hub.repos[REPO].commit(hub.repos[REPO].files | sides)
    convert(include=["docs", "*.txt"])
    assert sides.items() <= contents(Path("out")).items()


@pytest.mark.parametrize("failure", [Reply(429), Reply(500), Reply(503), Reply(cut=-1)])
def test_every_download_is_retried(hub, model, failure):
    tries = Counter()

    def twice(request):
        tries[request.path, request.span] += 1
        return failure if "/tree/" not in request.path and tries[request.path, request.span] <= 2 else None

    hub.refuse = twice
    convert()
    assert_as_local(model)


@pytest.mark.parametrize(
    "shorten",
    [lambda reply: replace(reply, cut=9000), lambda reply: replace(reply, body=reply.body[:9000])],
    ids=["dropped", "short"],
)
def test_a_body_that_ends_early_is_taken_up_where_it_stopped(hub, model, shorten):
    hub.fault = lambda request, reply: shorten(reply) if is_weights(request, reply) else None
    convert()
    assert set(hub.fetched(FIRST) + hub.fetched(SECOND)) == {1}
    assert_as_local(model)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda reply: Reply(200, bytes(len(reply.body))), "ignores requests for a range"),
        (lambda reply: replace(reply, headers={"Content-Range": "bytes 0-9/10"}), "another range"),
        (lambda reply: replace(reply, body=reply.body + b"!"), "more than it was asked for"),
        (lambda reply: replace(reply, body=b""), "less than it was asked for"),
        (lambda reply: replace(reply, cut=0), "download failed"),
        (lambda reply: Reply(502), "HTTP 502"),
    ],
)
def test_a_server_that_stays_wrong_is_named_and_nothing_is_left(hub, spoil, message):
    hub.fault = lambda request, reply: spoil(reply) if is_weights(request, reply) else None
    with pytest.raises(ResourceError, match=rf"org/model/model-0000.*{message}"):
        convert()
    assert os.listdir() == ["model"]


def test_a_body_that_makes_no_headway_is_retried_on_the_library_s_schedule(hub, monkeypatch):
    waits = []
    monkeypatch.setattr(http_requests, "FIRST_WAIT", 1)
    monkeypatch.setattr(time, "sleep", waits.append)
    hub.fault = lambda request, reply: replace(reply, cut=0) if request.path.endswith(INDEX) else None
    with pytest.raises(ResourceError):
        qconvert.inspect(REPO)
    assert waits == [1, 2, 4, 8, 8]


def test_scratch_counts_against_free_space(hub, model, monkeypatch):
    usage, size = shutil.disk_usage("."), convert(dry_run=True)["summary"]["bytes"]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=size + 50_000))
    with pytest.raises(ResourceError, match=r"out needs"):
        convert()
    with pytest.raises(ResourceError, match="set TMPDIR"):
        qconvert.verify(REPO)
    assert convert(model)["passed"]


@pytest.fixture
def separate(hub, tmp_path):
    """Two shards that share no layer."""
    shards = [{f"model.layers.{n}.mlp.down_proj.weight": normal(128, 128, seed=n, dtype=torch.float32)} for n in (0, 1)]
    hub.add(save_folder(tmp_path / "separate", shards))
    return tmp_path / "separate"


def wait_for_receipt():
    for _ in range(6000):
        if list(Path(".out.qconvert-partial/parts").glob("*.receipt")):
            return
        time.sleep(0.01)
    pytest.fail("no shard was finished")


def test_access_lost_in_mid_run_keeps_the_finished_shards(hub, separate):
    def expire(request):
        if request.path.endswith(SECOND) and (expired or (request.span and request.span[0] > 8)):
            wait_for_receipt()
            expired.append(True)
            return refusal(401, "GatedRepo")
        return None

    hub.refuse, expired = expire, []
    with pytest.raises(ResourceError, match="gated"):
        convert()
    hub.refuse = lambda _: None
    assert convert()["run"]["resumed_files"] == 1


def heed_ctrl_c():
    """A test run in the background would pass the signal on as ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def start(*arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "qconvert", *arguments, "-q"], stderr=subprocess.DEVNULL, preexec_fn=heed_ctrl_c
    )


@sample(2)
@pytest.mark.parametrize("way", ["any range", "mirror"])
@pytest.mark.parametrize(("sign", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_run_stopped_in_a_stalled_download_leaves_no_scratch_and_resumes(hub, separate, sign, status, way):
    def stall(request, reply):
        if is_weights(request, reply) and reply.served[0] == SECOND:
            hub.release.wait()

    hub.serves, hub.fault = way, stall
    with start("quantize", REPO, "--scheme", "fp8-block128", "-o", "out") as process:
        try:
            wait_for_receipt()
            process.send_signal(sign)
            assert process.wait(60) == status
        finally:
            process.kill()
    assert {path.suffix for path in Path(".out.qconvert-partial/parts").iterdir()} == {".part", ".receipt"}
    hub.fault = lambda *_: None
    hub.repos[REPO].commit(hub.repos[REPO].files | {".gitattributes": b"a later commit, with the same weights"})
    hub.served.clear()
    assert convert()["run"]["resumed_files"] == 1
    assert sum(hub.fetched(FIRST)) == header_size(hub.repos[REPO].files[FIRST])
    assert_as_local(separate)


def test_ctrl_c_does_not_wait_for_a_stalled_header(hub):
    stalled = threading.Event()

    def stall(request, reply):
        if request.storage:
            stalled.set()
            hub.release.wait()

    hub.fault = stall
    with start("inspect", REPO) as process:
        try:
            assert stalled.wait(60)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()


def test_a_subfolder_or_one_file_of_a_repository(hub, model, tmp_path):
    shutil.copytree(model, tmp_path / "nested/variants/bf16")
    hub.add(tmp_path / "nested", "org/nested")
    assert convert("org/nested/variants/bf16/", None)["run"]["output"] == "nested-variants-bf16-fp8-block128"
    convert(f"org/nested/variants/bf16/{INDEX}")
    assert_as_local(model)
    convert(f"org/nested/variants/bf16/{SECOND}", "one.safetensors")
    convert(model / SECOND, "local.safetensors")
    assert contents(Path("one.safetensors")) == contents(Path("local.safetensors"))
    with pytest.raises(InputError, match="has no file or folder variants/fp16"):
        convert("org/nested/variants/fp16")


def test_an_adapter_and_its_base_on_the_hub(hub, tmp_path):
    hub.add(TINY_LLAMA, "org/base")
    hub.add(save_adapter(TINY_LLAMA, tmp_path / "adapter", target_modules=["q_proj"]), "org/adapter")
    assert convert("org/base", adapter="org/adapter")["options"]["adapter"] == "org/adapter"
    assert_as_local(TINY_LLAMA, adapter=tmp_path / "adapter")
