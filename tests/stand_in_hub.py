"""A Hub on the loopback interface: enough of the API to download and to commit, with faults on demand."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

import pytest
from huggingface_hub import constants

from qconvert.hub import http_requests
from tests.checkpoints import contents

USER, TOKEN, READ_TOKEN = "org", "loopback-write", "loopback-read"
REPO = "org/model"
# A large file is served by storage, at a URL that is signed for any range or for one, or else by the hub itself.
WAYS = ("any range", "one range", "mirror")


def is_large(file):
    return file.endswith(".safetensors")


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def git_hash(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    commits: dict = field(default_factory=dict)
    refs: dict = field(default_factory=dict)

    def commit(self, files, ref="main"):
        self.refs[ref] = git_hash(repr((len(self.commits), sorted(files))).encode())
        self.commits[self.refs[ref]] = dict(files)
        return self.refs[ref]

    @property
    def files(self):
        return self.commits[self.refs["main"]]


@dataclass
class Request:
    method: str
    path: str
    token: str | None
    storage: bool
    span: tuple | None
    data: bytes
    accept: str


@dataclass
class Reply:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    cut: int | None = None  # the connection drops after this many bytes of the body; below zero, before any answer
    served: tuple | None = None  # the file, and the offset of the body in it


def as_json(document, status=200):
    return Reply(status, json.dumps(document).encode(), {"Content-Type": "application/json"})


def refusal(status, code):
    return Reply(status, headers={"X-Error-Code": code})


class Hub:
    """`fault(request, reply)` may wait, or return another reply. `refuse(request)` answers before anything is done."""

    def __init__(self):
        self.repos, self.blobs, self.requests, self.served = {}, {}, [], []
        self.fault = self.refuse = lambda *_: None
        self.signature, self.release = 0, threading.Event()
        self.serves = WAYS[0]
        self.servers = [self._start(storage) for storage in (False, True)]
        # Storage has another hostname, as the real Hub's has: some releases of the library tell the two apart by it.
        api, storage = (server.server_port for server in self.servers)
        self.url, self.storage_url = f"http://127.0.0.1:{api}", f"http://localhost:{storage}"

    def add(self, folder, name=REPO):
        self.repos.setdefault(name, Repo()).commit(contents(folder))
        return self.repos[name]

    def fetched(self, file):
        """How often each byte of a file was sent."""
        counts = [0] * len(self.repos[REPO].files[file])
        for name, offset, size in self.served:
            if name == file:
                counts[offset : offset + size] = [count + 1 for count in counts[offset : offset + size]]
        return counts

    def resolves(self, file):
        """The requests for a file that count against the Hub's rate limit."""
        return sum("/resolve/" in request.path and request.path.endswith(file) for request in self.requests)

    def close(self):
        self.release.set()
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def _start(self, storage):
        hub = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def handle(self):
                with suppress(ConnectionError):
                    super().handle()

            def respond(self):
                span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
                request = Request(
                    self.command,
                    unquote(urlsplit(self.path).path),
                    self.headers.get("Authorization", "").removeprefix("Bearer ") or None,
                    storage,
                    span and (int(span[1]), int(span[2])),
                    self.rfile.read(int(self.headers.get("Content-Length", 0))),
                    self.headers.get("Accept", ""),
                )
                hub.requests.append(request)
                reply = hub.refuse(request) or hub._route(request)
                reply = hub.fault(request, reply) or reply
                self.close_connection = reply.cut is not None and (reply.cut < 0 or self.command != "HEAD")
                if (reply.cut or 0) < 0:
                    return
                self.send_response(reply.status)
                for key, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
                    self.send_header(key, value)
                self.end_headers()
                if self.command != "HEAD":
                    body = reply.body[: reply.cut]
                    if reply.served:
                        hub.served.append((*reply.served, len(body)))
                    self.wfile.write(body)

            do_GET = do_HEAD = do_POST = do_PUT = respond

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 64

        server = Server(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        return server

    def _route(self, request):
        if request.storage:
            return self._storage(request)
        if request.path == "/api/whoami-v2":
            role = {TOKEN: "write", READ_TOKEN: "read"}.get(request.token)
            return as_json({"name": USER, "orgs": [], "auth": {"accessToken": {"role": role}}}) if role else Reply(401)
        if request.path == "/api/validate-yaml":
            invalid = "license: none of them" in json.loads(request.data)["content"]
            return as_json({"errors": [{"message": '"license" is not known'}]}, 400) if invalid else as_json({})
        if request.path == "/api/repos/create":
            asked = json.loads(request.data)
            if (name := f"{asked['organization']}/{asked['name']}") in self.repos:
                return as_json({"url": f"{self.url}/{name}"}, 409)
            self.repos[name] = Repo(private=asked.get("visibility") == "private")
            self.repos[name].commit({".gitattributes": b""})
            return as_json({"url": f"{self.url}/{name}"})
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(?:/([^/]+)(?:/(.*))?)?", request.path)
        name, action, rest = found.groups() if found else (None, None, None)
        repo = self.repos.get(name)
        if repo is None or (repo.private and request.token is None):
            return refusal(401 if request.token is None else 404, "RepoNotFound")
        if request.method == "POST" or action == "auth-check":
            allowed = request.token == TOKEN and name.startswith(f"{USER}/")
            return self._write(request, name, repo, action) if allowed else Reply(403)
        revision, _, file = rest.partition("/") if action in ("resolve", "tree") else (rest or "main", "", "")
        revision = revision or "main"
        if (commit := repo.refs.get(revision, revision)) not in repo.commits:
            return refusal(404, "RevisionNotFound")
        files = repo.commits[commit]
        if action == "tree" and file and not any(path.startswith(f"{file}/") for path in files):
            return refusal(404, "EntryNotFound")
        if action == "tree":
            return as_json([self._row(path, data) for path, data in files.items()])
        if action != "resolve":
            return as_json({"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in files]})
        if repo.gated and request.token != TOKEN:
            return refusal(401, "GatedRepo")
        if file not in files:
            return refusal(404, "EntryNotFound")
        if is_large(file) and self.serves != "mirror":
            location = f"{self.storage_url}/{self._sign(request.span)}/{name}/{commit}/{quote(file)}"
            if "xet-fileinfo" in request.accept:
                return as_json({})
            linked = {"X-Linked-Etag": sha256(files[file]), "X-Linked-Size": len(files[file])}
            return Reply(302, headers={"Location": location, "X-Repo-Commit": commit, **linked})
        return self._file(request, file, files[file], {"X-Repo-Commit": commit, "ETag": git_hash(files[file])})

    def _sign(self, span):
        """As on the real Hub, a URL that was asked for with a range is good for that range alone."""
        return "_".join(map(str, (self.signature, *(span or ()))))

    def _row(self, path, data):
        large = {"lfs": {"oid": sha256(data), "size": len(data), "pointerSize": 130}} if is_large(path) else {}
        return {"type": "file", "path": path, "size": len(data), "oid": git_hash(data), **large}

    def _file(self, request, file, data, headers):
        if request.span is None:
            return Reply(200, data, headers, served=(file, 0))
        first, last = request.span
        headers = headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
        return Reply(206, data[first : last + 1], headers, served=(file, first))

    def _storage(self, request):
        if request.method == "PUT":
            self.blobs[sha256(request.data)] = request.data
            return Reply()
        _, signature, owner, name, commit, file = request.path.split("/", 5)
        if signature != self._sign(request.span) and (self.serves == "one range" or signature != self._sign(None)):
            return Reply(403)
        return self._file(request, file, self.repos[f"{owner}/{name}"].commits[commit][file], {})

    def _write(self, request, name, repo, action):
        if action == "preupload":
            modes = [(row["path"], is_large(row["path"])) for row in json.loads(request.data)["files"]]
            rows = [{"path": p, "uploadMode": "lfs" if big else "regular", "shouldIgnore": False} for p, big in modes]
            return as_json({"files": rows})
        if action == "info":
            upload = {"actions": {"upload": {"href": f"{self.storage_url}/upload"}}}
            rows = json.loads(request.data)["objects"]
            return as_json({"objects": [row | ({} if row["oid"] in self.blobs else upload) for row in rows]})
        if action != "commit":
            return Reply()
        files = dict(repo.files)
        for line in map(json.loads, request.data.splitlines()):
            key, value = line["key"], line["value"]
            if key == "header" and value["parentCommit"] != repo.refs["main"]:
                return Reply(412)
            if key == "deletedFile":
                del files[value["path"]]
            elif key != "header":
                files[value["path"]] = base64.b64decode(value["content"]) if key == "file" else self.blobs[value["oid"]]
        commit = repo.commit(files)
        return as_json({"commitOid": commit, "commitUrl": f"{self.url}/{name}/commit/{commit}"})


@contextmanager
def serving(home):
    """A hub, with this process and its children pointed at it, logged out, and with an empty cache in `home`."""
    hub, cache = Hub(), str(home / "hub")
    with pytest.MonkeyPatch.context() as patch:
        switches = dict.fromkeys(("HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY"), "1")
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE"):
            patch.delenv(name, raising=False)
        for name, value in {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_HUB_CACHE": cache, **switches}.items():
            patch.setenv(name, value)
        patch.setenv("no_proxy", "127.0.0.1,localhost")
        # The library has read its variables already.
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": cache,
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
        }
        for name, value in (settings | switches).items():
            patch.setattr(constants, name, value)
        patch.setattr(http_requests, "FIRST_WAIT", 0.001)
        try:
            yield hub
        finally:
            hub.close()
