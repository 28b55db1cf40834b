"""A stream that lasts for as long as a test needs it. It is for nodes that are `unhurried`."""

import threading
from collections import defaultdict
from contextlib import closing

from tests.support.deployment import eventually

ENDLESS = 2500  # tokens, which take most of a minute


class Stream:
    def __init__(self, deployment, prompt, max_tokens=ENDLESS, **options):
        self._deployment, self._prompt, self._max_tokens, self._options = deployment, prompt, max_tokens, options
        self.token_ids = defaultdict(list)  # by choice
        self._closed = threading.Event()

    def __enter__(self):
        self.open()
        return self

    def __exit__(self, *_):
        self.close()

    def open(self):
        self._sent_before = self._sent()
        self.reader = self._deployment.background.submit(self._read)

    def close(self):
        self._closed.set()

    def __len__(self):
        return sum(map(len, list(self.token_ids.values())))

    def goes_on(self):
        """Waits for tokens that the master does not have yet."""
        goal = self._sent() - self._sent_before + 5
        eventually(lambda: len(self) > goal or self.reader.done())
        assert not self.reader.done(), self.reader.result()

    def assert_same_as_on(self, reference):
        self.close()
        assert self.reader.result() is None
        longest = max(map(len, self.token_ids.values()))
        for choice in reference.choices(self._prompt, max_tokens=longest, **self._options)[0]:
            token_ids = self.token_ids[choice["index"]]
            assert token_ids
            assert token_ids == choice["token_ids"][: len(token_ids)]

    def _sent(self):
        return self._deployment.metric("inter_token_latency_seconds_count")

    def _read(self):
        """Returns the error that ended the stream, if one did."""
        with closing(self._deployment.chunks(self._prompt, max_tokens=self._max_tokens, **self._options)) as chunks:
            for chunk in chunks:
                if self._closed.is_set() or "error" in chunk:
                    return chunk.get("error")
                for choice in chunk["choices"]:
                    self.token_ids[choice["index"]] += choice["token_ids"]
        return None
