"""A server on the loopback address that answers the part of the Hub's protocol that prmtrain uses."""

import base64
import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "1" * 40
_FILE = re.compile(r"/(?:datasets/)?(?P<repo>[^/]+/[^/]+)/resolve/[^/]+/(?P<path>.*)")
_API = re.compile(r"/api/\w+/(?P<repo>[^/]+/[^/]+)(?:/(?P<call>[^/]+)/[^/]+/?(?P<path>.*))?")


@contextmanager
def serve(repositories, gated=()):
    """Serve `{"owner/name": folder}` and yield the address. The files of the `gated` names are refused."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, repositories, gated)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def environment(address, home):
    """For a process whose only Hub is this server, and whose cache is its own."""
    own = {"HF_ENDPOINT": address, "HF_HOME": str(home / "cache"), "HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}
    return {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | own


class _Handler(BaseHTTPRequestHandler):
    def __init__(self, repositories, gated, *arguments):
        self.repositories, self.gated = repositories, gated
        super().__init__(*arguments)

    def do_GET(self):
        url = urlsplit(self.path)
        match = _FILE.fullmatch(unquote(url.path)) or _API.fullmatch(unquote(url.path))
        if match is None or match["repo"] not in self.repositories:
            return self.reply(b"", error="RepoNotFound")
        if match.re is _FILE and match["repo"] in self.gated:
            return self.reply(b"", error="GatedRepo", status=401)
        if "/no-such-revision" in url.path:
            return self.reply(b"", error="RevisionNotFound")
        root = self.repositories[match["repo"]]
        target = root / (match["path"] or "")
        if match.re is _FILE:
            return self.reply(target.read_bytes()) if target.is_file() else self.reply(b"", error="EntryNotFound")
        if match["call"] != "tree":
            files = [{"rfilename": str(path.relative_to(root))} for path in root.rglob("*") if path.is_file()]
            return self.reply(json.dumps({"id": match["repo"], "sha": COMMIT, "siblings": files}).encode())
        if not target.is_dir():
            return self.reply(b"", error="EntryNotFound")
        paths = target.rglob("*") if "recursive=true" in url.query.lower() else target.iterdir()
        return self.reply(json.dumps([_entry(root, path) for path in paths]).encode())

    do_HEAD = do_GET

    def do_POST(self):
        body, path = self.rfile.read(int(self.headers["Content-Length"])), urlsplit(self.path).path
        if path == "/api/validate-yaml":
            return self.reply(b"{}")
        if path == "/api/repos/create":
            name = "{organization}/{name}".format(**json.loads(body))
            if name not in self.repositories:
                return self.reply(b"", error="RepoNotFound")
            return self.reply(json.dumps({"url": f"http://{self.headers['Host']}/{name}"}).encode())
        match = _API.fullmatch(path)
        if match["call"] == "preupload":
            files = [
                {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in json.loads(body)["files"]
            ]
            return self.reply(json.dumps({"files": files}).encode())
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                target = self.repositories[match["repo"]] / line["value"]["path"]
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(base64.b64decode(line["value"]["content"]))
        url = f"http://{self.headers['Host']}/{match['repo']}/commit/{COMMIT}"
        return self.reply(json.dumps({"commitUrl": url, "commitOid": COMMIT}).encode())

    def reply(self, body, error=None, status=404):
        self.send_response(status if error else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("Content-Length", str(len(body)))
        self.send_header(*("X-Error-Code", error) if error else ("ETag", hashlib.sha1(body).hexdigest()))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _entry(root, path):
    kind = "file" if path.is_file() else "directory"
    return {"type": kind, "path": str(path.relative_to(root)), "size": path.stat().st_size, "oid": COMMIT}
