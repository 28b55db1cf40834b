"""Requests of every kind, and clients that send them over and over, and resume what a master drops."""

import random
import threading
import time
from contextlib import contextmanager
from itertools import count

import httpx

from tests.support.deployment import Deployment
from tests.support.events import events_of
from tests.support.models import random_prompt

_DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
_RECORD = {"type": "object", "properties": {"n": _DIGIT}, "required": ["n"], "additionalProperties": False}
_SCHEMA = {"type": "array", "items": _RECORD, "minItems": 8}


def request(seed):
    rng = random.Random(seed)
    options = [
        {"n": rng.randint(2, 4)},
        {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2},
        {"stop": rng.sample("abcdefgh", 2)},
        {"structured_outputs": {"json": _SCHEMA}, "ignore_eos": False},
        {"logprobs": 2, "echo": rng.random() < 0.3},
        {"stream": True},
        {"stream": True},
    ]
    chosen = {name: value for option in options if rng.random() < 0.35 for name, value in option.items()}
    shared = random_prompt(300, seed=rng.randrange(3))[: rng.choice([0, 0, 64, 150, 300])]
    prompt = shared + random_prompt(rng.randint(1, 400 - len(shared)), seed + 3)
    return {"prompt": prompt, "seed": seed, "max_tokens": rng.randint(1, 200), "cache_salt": "", **chosen}


def result_of(cluster, seed):
    """The choices and usage of a request, without the cached-token count, which does depend on the cluster."""
    choices, usage = cluster.choices(**request(seed))
    assert 0 <= usage.pop("prompt_tokens_details")["cached_tokens"] < usage["prompt_tokens"]
    return choices, usage


class ResumingDeployment(Deployment):
    """Its requests are tried again only if a master's death can be to blame."""

    outages = 0  # is odd from a master's death until the next is ready
    resumes = 0

    def post(self, prompt, **options):
        while True:
            with self._excusing_outages():
                return super().post(prompt, **options).raise_for_status()

    def events(self, path, body):
        last_id = None
        while True:
            with self._excusing_outages():
                for number, event in enumerate(events_of(self.http, path, body, last_id)):
                    self.resumes += bool(last_id and not number)
                    last_id = event.id
                    yield event
                return

    @contextmanager
    def _excusing_outages(self):
        before = self.outages
        try:
            yield
        except (httpx.TransportError, httpx.HTTPStatusError) as error:
            is_passing = isinstance(error, httpx.TransportError) or error.response.status_code == 503
            if not (is_passing and (before % 2 or self.outages != before)):
                raise
            time.sleep(0.2)


class Clients:
    def __init__(self, cluster, expected):
        self._cluster, self._expected = cluster, expected
        self._turns = count()
        self.answered, self.problems = [], []

    def __enter__(self):
        self._done = threading.Event()
        self._threads = [self._cluster.background.submit(self._send_requests) for _ in range(8)]

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.result()

    def _send_requests(self):
        while not self._done.is_set():
            seed = next(self._turns) % len(self._expected)
            try:
                if result_of(self._cluster, seed) != self._expected[seed]:
                    self.problems.append(f"request {seed} differs")
            except Exception as error:
                self.problems.append(f"request {seed} failed: {error!r}")
            self.answered.append(seed)
