"""Real Baton processes, and a client's view of them."""

import json
import os
import random
import secrets
import signal
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.events import events_of

BATON = str(Path(sys.executable).with_name("baton"))
UNHURRIED = sys.executable, "-P", str(Path(__file__).with_name("unhurried.py"))
PATIENCE_S = 180  # only ever reached by a test that is failing
_HAND_OFF = "--local-prefill=never"  # unless a test's own flags say otherwise


def eventually(condition):
    """The longer that it takes, the less often it asks, or asking would take a core from what it waits for."""
    began = time.monotonic()
    while not (result := condition()):
        waited_s = time.monotonic() - began
        assert waited_s < PATIENCE_S, "the condition never came true"
        time.sleep(min(0.02 + waited_s / 10, 0.2))
    return result


def free_port():
    """From below the range that the system hands out, so that nothing else takes it before it is used."""
    while True:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", random.SystemRandom().randrange(10000, 30000)))
            except OSError:
                continue
            return probe.getsockname()[1]


def run_baton(*arguments, stdin="", **environment):
    line, options = [BATON, *map(str, arguments)], {"capture_output": True, "text": True, "timeout": PATIENCE_S}
    return subprocess.run(line, input=stdin, env=os.environ | environment, **options)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_error(reply, status, param):
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert error["code"]
    assert (param or "") in error["message"]


def strict_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


@dataclass(frozen=True)
class Answer:
    text: str
    token_ids: list
    finish_reason: str
    usage: dict

    @classmethod
    def of_chunks(cls, chunks):
        *parts, last = chunks
        choices = [part["choices"][0] for part in parts]
        text, token_ids = "".join(c["text"] for c in choices), [i for c in choices for i in c["token_ids"]]
        return cls(text, token_ids, choices[-1]["finish_reason"], last["usage"])


class Process(subprocess.Popen):
    def __init__(self, arguments, log_file, program=(BATON,), **options):
        self.log_file = log_file
        with log_file.open("wb") as log:
            super().__init__(
                [*program, *map(str, arguments)], stdout=log, stderr=log, start_new_session=True, **options
            )

    @property
    def log(self):
        return self.log_file.read_text()


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


class Deployment:
    def __init__(self, model, folder, ca_file=None, api_key=None):
        self.model = str(model)
        self.folder = folder
        self.port = free_port()
        self.url = f"{'https' if ca_file else 'http'}://127.0.0.1:{self.port}"
        self._tls = ssl.create_default_context(cafile=ca_file) if ca_file else False
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=self._headers, verify=self._tls, timeout=PATIENCE_S, trust_env=False
        )
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self.background = ThreadPoolExecutor(64)
        self.processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()
            print(f"--- {process.args}\n{process.log[-5000:]}")
        self.background.shutdown()
        self.http.close()
        self.openai.close()
        assert not [process.args for process in self.processes if "Traceback" in process.log]

    # Starting processes.

    def run(self, *arguments, **options):
        self.processes.append(Process(arguments, self.folder / f"{len(self.processes)}.log", **options))
        return self.processes[-1]

    def serve(self, *flags, **options):
        process = self.run("serve", self.model, f"--port={self.port}", *_modest(flags), _HAND_OFF, *flags, **options)
        last_words = "Baton is serving" if "--log-format=json" in flags else "curl"
        eventually(lambda: last_words in process.log or process.poll() is not None)
        assert process.poll() is None, process.log
        return self

    def master(self, *flags, **options):
        return self.run("master", self.model, f"--port={self.port}", _HAND_OFF, *flags, **options)

    def node(self, role, *flags, master=None, model=None, unhurried=False, **options):
        arguments = role, model or self.model, f"--master={master or self.url}", *_modest(flags), *flags
        return self.run(*arguments, program=UNHURRIED if unhurried else (BATON,), **options)

    def command(self, name, *arguments, **options):
        """Runs a command that talks to this cluster, to its end."""
        return run_baton(name, f"--url={self.url}", *arguments, **options)

    def wait_for_nodes(self, count, without=None):
        """`without` is the id of a node that must have gone."""

        def joined():
            try:
                ids = [node["id"] for node in self.nodes()]
                return len(ids) == count and without not in ids
            except httpx.TransportError:
                return False

        eventually(joined)

    # Looking at the cluster.

    def nodes(self, role=None):
        return [node for node in self.http.get("/cluster").json()["nodes"] if role in (None, node["role"])]

    def metrics(self):
        return Metrics(self.http.get("/metrics").text)

    def metric(self, name, **labels):
        return self.metrics().sum(name, **labels)

    def wait_until_clean(self):
        def clean():
            cluster = self.http.get("/cluster").json()
            pools = [node[kind] for node in cluster["nodes"] for kind in ("pages", "window_pages") if node[kind]]
            for pages in pools:
                assert pages["free"] + pages["cached"] + pages["held"] == pages["total"]
            busy = [node for node in cluster["nodes"] if node["running"] or node["transfers"]]
            return not (busy or cluster["queued"] or any(pages["held"] for pages in pools))

        eventually(clean)

    # Asking it.

    def post(self, prompt, **options):
        return self.http.post(_route(prompt), json=_body(prompt, options))

    def complete(self, prompt, stream=False, **options):
        if stream:
            return Answer.of_chunks(list(self.chunks(prompt, **options)))
        reply = self.post(prompt, **options)
        assert reply.status_code == 200, reply.text
        (choice,) = reply.json()["choices"]
        return Answer(choice["text"], choice["token_ids"], choice["finish_reason"], reply.json()["usage"])

    def chunks(self, prompt, **options):
        body = _body(prompt, {"stream": True, "stream_options": {"include_usage": True}, **options})
        with closing(self.events(_route(prompt), body)) as events:
            yield from (strict_json(event.data) for event in events if event.data != "[DONE]")

    def events(self, path, body):
        return events_of(self.http, path, body)

    def choices(self, prompt, stream=False, **options):
        """Each choice, whole or put together from its chunks, and the usage."""
        if not stream:
            reply = self.post(prompt, **options)
            assert reply.status_code == 200, reply.text
            return strict_json(reply.text)["choices"], reply.json()["usage"]
        *chunks, last = self.chunks(prompt, **options)
        choices = {}
        for (part,) in (chunk["choices"] for chunk in chunks):
            if (choice := choices.setdefault(part["index"], part)) is not part:
                assert choice["finish_reason"] is None
                choice["finish_reason"] = part["finish_reason"]
                choice["text"] += part["text"]
                choice["token_ids"] += part["token_ids"]
                for name, values in (part["logprobs"] or {}).items():
                    choice["logprobs"][name] += values
        return [choices[index] for index in sorted(choices)], last["usage"]

    def submit(self, prompt, **options):
        return self.background.submit(self.complete, prompt, **options)

    def connect(self, prompt, **options):
        """Sends a request on a bare socket, for the test to close when it likes."""
        body = json.dumps(_body(prompt, options)).encode()
        connection = socket.create_connection(("127.0.0.1", self.port))
        if self._tls:
            connection = self._tls.wrap_socket(connection, server_hostname="127.0.0.1")
        headers = {"Host": "localhost", "Content-Length": len(body), **self._headers}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        connection.sendall(f"POST {_route(prompt)} HTTP/1.1\r\n{head}\r\n".encode() + body)
        return connection


def _modest(flags):
    """One thread for each node, since threads that share a core with other tests wait for each other."""
    if any(str(flag).startswith("--backend-url") for flag in flags):
        return ["--device=auto"]  # and not the tests' own, which could not change that engine
    return [] if {"--backend=vllm", "--backend=sglang"} & set(flags) else ["--threads=1"]


def _is_chat(prompt):
    return isinstance(prompt, list) and any(isinstance(item, dict) and "role" in item for item in prompt)


def _route(prompt):
    return "/v1/chat/completions" if _is_chat(prompt) else "/v1/completions"


def _body(prompt, options):
    """With a fresh salt, so that the whole prompt is computed and handed off, whatever was asked before."""
    defaults = {"seed": 7, "max_tokens": 24, "ignore_eos": True, "return_token_ids": True}
    return {
        "messages" if _is_chat(prompt) else "prompt": prompt,
        **defaults,
        "cache_salt": secrets.token_hex(8),
        **options,
    }


class Metrics:
    def __init__(self, text):
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def sum(self, name, **labels):
        values = [s.value for s in self.samples if s.name == f"baton_{name}" and labels.items() <= s.labels.items()]
        assert values, f"baton_{name}{labels} is not exported"
        return sum(values)
