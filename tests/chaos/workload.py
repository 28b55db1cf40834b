"""Requests of every kind, and clients that send them over and over."""

import random
import threading
from itertools import count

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
