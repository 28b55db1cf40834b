"""A stand-in for the Hugging Face hub on loopback. It has one model, `test/tiny`."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler

from tests.support.fake_server import LoopbackServer

NAME, COMMIT = "test/tiny", "a" * 40


class Hub(LoopbackServer):
    def __init__(self, model, home):
        super().__init__(_Handler)
        self.files = {str(file.relative_to(model)): file.read_bytes() for file in model.rglob("*") if file.is_file()}
        self.environment = {"HF_ENDPOINT": self.url, "HF_HOME": str(home)}
        self.stall_on = None  # a GET whose path holds this is never answered
        self.stalling = threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.stall_on is not None and self.server.stall_on in self.path:
            self.server.stalling.set()
            self.server.ending.wait()
        else:
            self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        files, path = self.server.files, self.path.partition("?")[0]
        if "/tree/" in path:
            tree = [{"type": "file", "path": key, "size": len(data), "oid": _oid(data)} for key, data in files.items()]
            body = json.dumps(tree).encode()
        elif path.startswith("/api/"):
            body = json.dumps({"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}).encode()
        else:
            body = files.get(path.partition("/resolve/")[2].partition("/")[2], b"")
        found = NAME in path and body
        self.send_response(200 if found else 404)
        if not found:
            self.send_header("X-Error-Code", "EntryNotFound" if NAME in path else "RepoNotFound")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{_oid(body)}"')
        self.end_headers()
        return body


def _oid(data):
    return hashlib.sha1(data).hexdigest()
