"""An OpenAI-compatible server on loopback, whose replies a test decides."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

USAGE = {"usage": {"prompt_tokens": 1, "completion_tokens": 1}}


class Reply(NamedTuple):
    status: int
    text: str
    headers: tuple = ()


def stream(*chunks):
    return Reply(200, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks))


def error(code):
    return {"error": {"message": f"It is {code}.", "code": code}}


def refusal(status, code, *headers):
    return Reply(status, json.dumps(error(code)), headers)


def in_capitals(body):
    return stream({"choices": [{"text": body["prompt"].upper(), "finish_reason": "stop"}]}, USAGE)


class LoopbackServer(ThreadingHTTPServer):
    """Serves on a free port, on a thread of its own, for the length of a `with` block."""

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.ending = threading.Event()  # a handler that must never answer waits for this

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.ending.set()
        self.shutdown()
        self.server_close()


class FakeServer(LoopbackServer):
    """`answer` turns a POST's body into a `ReplyFormatter`, or into None to hang up. `asked` keeps the bodies."""

    request_queue_size = 256

    def __init__(self, answer=in_capitals):
        super().__init__(_Handler)
        self.answer, self.asked = answer, []
        self.models = {"data": [{"id": "m", "owned_by": "vllm"}]}
        self.is_frozen = False  # a frozen server answers no GET


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.is_frozen:
            self.server.ending.wait()
        with suppress(ConnectionError):
            self._send(Reply(200, json.dumps(self.server.models)) if self.path == "/v1/models" else Reply(404, ""))

    def do_POST(self):
        with suppress(ConnectionError, json.JSONDecodeError):  # the client may have been killed
            self.server.asked.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if reply := self.server.answer(body):
                self._send(reply)

    def _send(self, reply):
        self.send_response(reply.status)
        for header in reply.headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(reply.text.encode())

    def log_message(self, *_):
        pass
