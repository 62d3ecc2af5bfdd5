import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest

import qconvert
from qconvert import InputError, ResourceError
from qconvert.output import push_checks, upload
from tests.checkpoints import INDEX, contents, llama, normal, one_weight
from tests.stand_in_hub import READ_TOKEN, REPO, TOKEN, Reply, Repo, serving

TARGET = "org/result"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path / "home") as hub:
        os.environ["HF_TOKEN"] = TOKEN
        yield hub
        os.environ.pop("HF_TOKEN", None)


def push(source, target=TARGET, **options):
    return qconvert.quantize(source, "fp8-block128", **{"output": "out", "push_to_hub": target, **options})


def holding(hub, files):
    hub.repos[TARGET] = Repo()
    hub.repos[TARGET].commit(files)
    return hub.repos[TARGET]


def test_a_new_repository_is_private_and_gets_the_whole_model_in_one_commit(hub, model):
    record = push(model)
    repo = hub.repos[TARGET]
    assert repo.private
    assert list(repo.commits.values()) == [{".gitattributes": b""}, {".gitattributes": b"", **contents(Path("out"))}]
    assert record["run"]["pushed"] == {"repository": TARGET, "commit": repo.refs["main"]}
    assert not any(request.token for request in hub.requests if request.storage)
    assert qconvert.verify(TARGET, model)["passed"]


@pytest.mark.parametrize("options", [{"max_error": 1e-6}, {"dry_run": True}])
def test_only_a_verified_result_is_uploaded(hub, model, options):
    assert "pushed" not in push(model, **options)["run"]
    assert not hub.repos and all(request.method == "GET" for request in hub.requests)


@pytest.mark.parametrize(
    ("token", "target", "message"),
    [
        ("", TARGET, "needs a token"),
        ("mistyped", TARGET, "HTTP 401"),
        (READ_TOKEN, TARGET, "read-only"),
        (TOKEN, "other/new", "cannot create repositories under other"),
        (TOKEN, "other/model", "HTTP 403"),
        (TOKEN, "result", "as org/name"),
    ],
)
def test_credentials_are_checked_before_any_work(hub, model, token, target, message):
    os.environ["HF_TOKEN"] = token
    hub.add(model, "other/model")
    with pytest.raises(InputError, match=message):
        push(model, target, progress=lambda *_: pytest.fail("it converted"))
    assert os.listdir() == ["model"]


def test_the_source_is_never_the_target(hub, model):
    hub.add(model)
    with pytest.raises(InputError, match="is the source"):
        push(REPO, REPO, overwrite=True)


def test_replacing_a_model_needs_overwrite_and_leaves_none_of_its_files(hub, model):
    stale = ["model.safetensors", "pytorch_model.bin.index.json", "onnx/model.onnx", "chat_template.jinja"]
    own = {".gitattributes": b"", "LICENSE": b"terms", "chart.png": b"picture"}
    repo = holding(hub, dict.fromkeys([*stale, "recipe.yaml", INDEX], b"old") | own)
    with pytest.raises(InputError, match=r"holds a model already\. Pass --overwrite"):
        push(model, progress=lambda *_: pytest.fail("it converted"))
    push(model, overwrite=True)
    assert repo.files == own | contents(Path("out"))
    assert (len(repo.commits), repo.private) == (2, False)


def test_a_model_card_that_is_there_is_kept(hub, model):
    (model / "README.md").write_text("The source's card")
    repo = holding(hub, {"README.md": b"Written for the release"})
    push(model)
    assert repo.files == contents(Path("out")) | {"README.md": b"Written for the release"}


def test_a_card_that_outlives_its_weights_no_longer_describes_them(hub, model):
    push(model, card="org/base")
    repo = hub.repos[TARGET]
    repo.commit(repo.files | {"README.md": repo.files["README.md"] + b"\n## Thanks\n\nTyped on the Hub.\n"})
    qconvert.quantize(model, "nvfp4", output="again", push_to_hub=TARGET, overwrite=True)
    card = repo.files["README.md"].decode()
    assert "base_model: org/base" in card and "fp8" not in card and "Typed on the Hub." in card


@pytest.mark.parametrize("is_on_the_hub", [False, True])
def test_private_files_are_neither_fetched_nor_uploaded(hub, model, is_on_the_hub):
    for file in ("hf_token.txt", "train.jsonl", "notes.txt"):
        (model / file).write_text("confidential" if file != "notes.txt" else "asked for")
    hub.add(model)
    record = push(REPO if is_on_the_hub else model, include="notes.txt")
    files = hub.repos[TARGET].files
    assert record["left_out"] == ["hf_token.txt", "train.jsonl"] and files["notes.txt"] == b"asked for"
    assert not any(word in b"".join(files.values()) for word in (b"confidential", b"hf_token"))
    assert not hub.resolves("hf_token.txt")


def test_a_single_file_goes_up_under_its_own_name_beside_others(hub, tmp_path):
    repo = holding(hub, {"other.safetensors": b"kept"})
    push(one_weight(tmp_path, normal(128, 128)), output="small.safetensors")
    assert repo.files == {"other.safetensors": b"kept", "small.safetensors": Path("small.safetensors").read_bytes()}


@pytest.mark.parametrize("step", ["/repos/create", "/preupload/", "/objects/batch", "/upload", "/commit/"])
def test_after_a_failed_upload_the_same_command_uploads_without_converting(hub, model, step):
    hub.refuse = lambda request: Reply(403) if step in request.path else None
    with pytest.raises(ResourceError, match="upload to org/result failed: HTTP 403"):
        push(model)
    assert all(list(repo.files) == [".gitattributes"] for repo in hub.repos.values())
    hub.refuse = lambda _: None
    assert push(model)["run"]["resumed_files"] == 2
    assert contents(Path("out")).items() <= hub.repos[TARGET].files.items()


def test_a_commit_that_fails_for_a_while_is_retried(hub, model):
    failures = [Reply(503), Reply(cut=-1), Reply(429)]
    hub.refuse = lambda request: failures.pop() if failures and "/commit/" in request.path else None
    push(model)
    assert (failures, len(hub.repos[TARGET].commits)) == ([], 2)
    assert sum(request.method == "PUT" for request in hub.requests) == 2


def test_a_commit_whose_answer_is_lost_is_recognised(hub, model):
    hub.fault = lambda request, reply: replace(reply, cut=-1) if "/commit/" in request.path else None
    assert push(model)["run"]["pushed"]["commit"] == hub.repos[TARGET].refs["main"]
    assert len(hub.repos[TARGET].commits) == 2


def test_a_run_that_ended_just_after_its_commit_finishes_without_overwrite(hub, model):
    hub.fault = lambda request, reply: Reply(400) if "/commit/" in request.path else None
    with pytest.raises(ResourceError):
        push(model)
    assert push(model)["run"]["published"]
    assert len(hub.repos[TARGET].commits) == 2


def test_a_model_that_someone_commits_meanwhile_is_not_replaced(hub, model, tmp_path):
    theirs = contents(llama(tmp_path / "theirs", seed=50))

    def race(request):
        if "/commit/" in request.path:
            hub.repos[TARGET].commit(theirs)

    hub.refuse = race
    with pytest.raises(ResourceError, match="holds a model already"):
        push(model)
    assert hub.repos[TARGET].files == theirs


@pytest.mark.parametrize(
    ("card", "message"), [(b"---\nlicense: none of them\n---\n", '"license" is not known'), (b"caf\xe9", "not UTF-8")]
)
def test_the_card_is_checked_before_any_work_if_it_will_be_uploaded(hub, model, card, message):
    (model / "README.md").write_bytes(card)
    with pytest.raises(InputError, match=message):
        push(model, progress=lambda *_: pytest.fail("it converted"))
    assert not hub.repos
    holding(hub, {"README.md": b"Written for the release"})
    assert push(model)["run"]["pushed"]


def test_a_folder_that_the_hub_would_refuse_is_refused_before_any_work(hub, model, monkeypatch):
    monkeypatch.setattr(push_checks, "FOLDER_ENTRIES", 4)
    with pytest.raises(InputError, match="takes 4 in a folder"):
        push(model, progress=lambda *_: pytest.fail("it converted"))


@pytest.mark.parametrize(("limit", "most"), [("COMMIT_FILES", 3), ("COMMIT_BYTES", 1000)])
def test_several_commits_never_show_a_loader_part_of_a_model(hub, model, tmp_path, monkeypatch, limit, most):
    monkeypatch.setattr(upload, limit, most)
    old = contents(llama(tmp_path / "old", seed=50))
    repo = holding(hub, old)
    push(model, overwrite=True)
    first, *between, last = repo.commits.values()
    assert (first, last) == (old, contents(Path("out")))
    assert between and all("config.json" not in files for files in between)


@pytest.mark.parametrize("failure", [Reply(503), Reply(403)])
def test_an_upload_of_several_commits_goes_on_where_it_stopped(hub, model, monkeypatch, failure):
    monkeypatch.setattr(upload, "COMMIT_FILES", 2)
    answers = [failure, None]
    hub.refuse = lambda request: answers.pop() if answers and "/commit/" in request.path else None
    with pytest.raises(ResourceError) if failure.status == 403 else nullcontext():
        push(model)
    assert Path("out").exists() or push(model)["run"]["resumed_files"] == 2
    assert [len(files) for files in hub.repos[TARGET].commits.values()] == [1, 3, 5, 7]
    assert hub.repos[TARGET].files == {".gitattributes": b"", **contents(Path("out"))}
