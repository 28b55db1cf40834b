"""A reverse proxy on loopback that serves a master under a prefix."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from tests.support.deployment import PATIENCE_S

_PREFIX = "/baton"


class ReverseProxy(ThreadingHTTPServer):
    def __init__(self, target_url):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}{_PREFIX}"
        self.target = httpx.Client(base_url=target_url, timeout=PATIENCE_S, trust_env=False)
        self.status = None  # set it to answer with a page of the proxy's own

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        self.target.close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with suppress(ConnectionError):  # the page has been closed
            if self.server.status or not self.path.startswith(_PREFIX):
                self.send_error(self.server.status or 404)
            else:
                self._forward(body)

    def do_POST(self):
        self.do_GET()

    def _forward(self, body):
        path = self.path.removeprefix(_PREFIX) or "/"
        reply = self.server.target.request(self.command, path, headers=self.headers.items(), content=body)
        self.send_response_only(reply.status_code)
        for name, value in reply.headers.items():
            if name != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.content)
