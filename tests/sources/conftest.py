"""A stand-in for the Hugging Face hub on loopback, with an empty cache."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants


class Hub(ThreadingHTTPServer):
    """Serves one repository, owner/repo."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.main = {}, None
        self.requests, self.downloads, self.ranged_bytes = [], [], 0
        self.gated, self.honours_ranges, self.lists_sizes, self.forbidden = False, True, True, set()
        self.refusal = None  # (status, reason) for every request

    def publish(self, files):
        self.main = f"{len(self.commits) + 1:040x}"
        self.commits[self.main] = files
        return self.main

    def handle_error(self, *_):
        """A client may hang up once it has the bytes it wants."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.split("?")[0]
        hub.requests.append(path)
        if hub.refusal:
            return self.reply(hub.refusal[0], headers={"X-Error-Message": hub.refusal[1]})
        match = re.fullmatch(r"(?:/api/models)?/owner/repo(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if not match:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        route, revision, name = match.groups()
        commit = hub.main if revision in (None, "main") else revision
        if commit not in hub.commits:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if route == "resolve":
            return self.send_file(commit, name, files[name])
        if route == "tree":
            listing = [{"type": "file", "path": key, "size": len(data), "oid": "0"} for key, data in files.items()]
        else:
            siblings = [{"rfilename": k, "size": len(v) if hub.lists_sizes else None} for k, v in files.items()]
            listing = {"id": "owner/repo", "sha": commit, "siblings": siblings}
        self.reply(200, json.dumps(listing).encode())

    do_HEAD = do_GET

    def send_file(self, commit, name, data):
        hub = self.server
        if hub.gated or name in hub.forbidden:
            code = {"X-Error-Code": "GatedRepo"} if hub.gated else {}
            return self.reply(403, headers={"X-Error-Message": "Awaiting review"} | code)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and hub.honours_ranges:
            part = data[int(wanted[1]) : int(wanted[2]) + 1]
            hub.ranged_bytes += len(part)
            return self.reply(206, part, headers)
        if self.command == "GET" and not wanted:
            hub.downloads.append(name)
        self.reply(200, data, headers)

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def use_endpoint(monkeypatch, tmp_path):
    def use(port):
        url = f"http://127.0.0.1:{port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)

    return use


@pytest.fixture
def hub(use_endpoint):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        use_endpoint(server.server_port)
        yield server
        server.shutdown()
