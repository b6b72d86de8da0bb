"""As much of the Hugging Face Hub as downloads and uploads need, on loopback."""

import base64
import hashlib
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

COMMIT = "1" * 40


@contextmanager
def mock_hub():
    """`repos` has each one's files by name, and whether it is "private". The user is "me".

    A file that is a number is answered with that status, and with `is_down` everything is with 503.
    `waits` has the seconds that the client would have slept before trying again.
    """
    from huggingface_hub import constants
    from huggingface_hub.utils import _http

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        server.repos = {}
        server.is_down = False
        server.waits = []
        address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        settings |= {"HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(Path("hub-cache").resolve())}
        settings |= {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        clock = SimpleNamespace(**vars(time) | {"sleep": server.waits.append})
        patch.setattr(_http, "time", clock)
        for name, value in {"HF_TOKEN": "hf_test", "NO_PROXY": "127.0.0.1"}.items():
            patch.setenv(name, value)
        try:
            yield server
        finally:
            server.shutdown()


def files_of(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


class _Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.is_down:
            return self.answer({}, 503)
        parts = self.path.partition("?")[0].removeprefix("/api/models").split("/")[1:]
        name = "/".join(parts[:2])
        if (repo := self.server.repos.get(name)) is None:
            return self.answer({}, 404, {"X-Error-Code": "RepoNotFound"})
        if parts[2:3] == ["resolve"]:
            content, headers = repo.get("/".join(parts[4:]), 404), {"X-Repo-Commit": COMMIT}
            if isinstance(content, int):
                code = {404: "EntryNotFound", 403: "GatedRepo"}.get(content, "")
                return self.answer({}, content, headers | {"X-Error-Code": code})
            return self.answer(content, 200, headers | {"ETag": hashlib.sha1(content).hexdigest()})
        if parts[2:3] == ["tree"]:
            names = [file for file in repo if file != "private" and len(parts) == 4]
            return self.answer([{"type": "file", "path": n, "size": 1, "oid": "1"} for n in names])
        return self.answer({"id": name, "sha": COMMIT, "private": repo.get("private")})

    do_HEAD = do_GET

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        address, name = f"http://{self.headers['Host']}", "/".join(self.path.split("/")[3:5])
        if self.path.endswith("/repos/create"):
            asked = json.loads(body)
            name = f"{asked.get('organization') or 'me'}/{asked['name']}"
            status = 409 if name in self.server.repos else 200
            is_private = asked.get("private") or asked.get("visibility") == "private"
            self.server.repos.setdefault(name, {"private": is_private})
            return self.answer({"url": f"{address}/{name}"}, status)
        if "/preupload/" in self.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            return self.answer({"files": [file | plain for file in json.loads(body)["files"]]})
        for entry in map(json.loads, body.splitlines() if "/commit/" in self.path else ()):
            repo, value = self.server.repos[name], entry["value"]
            if entry["key"] == "file":
                repo[value["path"]] = base64.b64decode(value["content"])
            elif entry["key"] == "deletedFile":
                del repo[value["path"]]
        return self.answer({"commitUrl": f"{address}/{name}/commit/1", "commitOid": COMMIT})

    def answer(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
