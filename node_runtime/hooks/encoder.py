"""Runs the vision or audio encoder on a prompt's media, before the prompt is prefilled.

Nothing happens until a sequence is about to be scheduled, and then only for media that its cached prefix does not
cover. So a node that decodes from received KV never sees a pixel. The encoder's inputs are fetched from the master a
few at a time, and the encoder has a thread of its own, so the engine keeps stepping meanwhile.
"""

import base64
from collections.abc import Callable, Container
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from baton_common.errors import first_line
from baton_common.protocol.messages import AttemptFailed, EncoderInput, EncoderInputWanted, GenerateCommand, MediaItem
from model_engine.cache.block_manager import BlockTable
from model_engine.cache.latents import OutOfPages
from model_engine.models.interface import Encoder
from model_engine.scheduling.encoder_cache import EncoderCache
from model_engine.scheduling.scheduler import Scheduler
from model_engine.scheduling.sequence import Sequence
from node_runtime.hooks.base import Emit, StepLoopHook
from node_runtime.inbox import Post

_MAX_JOBS = 3


@dataclass(eq=False)
class _EncoderJob:
    wanted: EncoderInputWanted
    item: MediaItem
    output: Future[NDArray[np.float32]] | None = None  # set once the input has arrived


class EncoderHook(StepLoopHook):
    def __init__(
        self,
        scheduler: Scheduler,
        encoder: Encoder | None,
        cache: EncoderCache,
        emit: Emit,
        post: Post,
        clock: Callable[[], float],
    ) -> None:
        self.inputs_encoded = 0
        self._scheduler, self._encoder, self._cache = scheduler, encoder, cache
        self._emit, self._post, self._clock = emit, post, clock
        self._thread = ThreadPoolExecutor(1, "encoder")
        self._jobs: dict[tuple[str, int], _EncoderJob] = {}  # by the item's cache key and the input's number
        self._is_full = False  # a sequence found no room in the cache in this step, so no later one may take any
        self._input_s = 0.0  # how long the latest input took to encode

    @property
    def backlog_s(self) -> float:
        return self._input_s * sum(1 for holder in self._cache.holders for _ in self._cache.missing(holder))

    def on_request(self, request: GenerateCommand, sequence: Sequence) -> bool:
        """Gives every choice a gate, since any of them may end up prefilling the prompt alone."""
        for choice in (sequence, *sequence.siblings) if request.media_items else ():
            choice.gates.append(_AwaitMediaGate(partial(self._prepare, choice)))
        return False

    def receive(self, sent: EncoderInput) -> None:
        for key, job in self._jobs.items():
            if job.output is None and job.wanted == EncoderInputWanted(sent.attempt, sent.digest, sent.number):
                self._start(key, job, sent.data)

    def before_step(self) -> None:
        """Releases the encoder outputs, and cancels the jobs, that no sequence needs any more."""
        self._is_full, live = False, self._scheduler.sequences
        for holder in list(self._cache.holders):
            if live.get(holder.attempt, {}).get(holder.choice) is not holder or holder.computed >= holder.media_end:
                self._cache.release(holder)
        for key, job in list(self._jobs.items()):
            if job.wanted.attempt not in live and (job.output is None or job.output.cancel()):
                del self._jobs[key]

    def _prepare(self, sequence: Sequence) -> bool:
        """Asks for the inputs that the sequence still needs encoded, and returns whether it needs none."""
        cached_tokens = self._scheduler.prefix_cache.cached_tokens(sequence)
        if cached_tokens >= sequence.media_end:
            return True
        if not self._reserve(sequence, cached_tokens):
            self._is_full = True
            return False
        missing = list(self._cache.missing(sequence))
        for key, item, number in missing:
            if (key, number) not in self._jobs and len(self._jobs) < _MAX_JOBS:
                wanted = EncoderInputWanted(sequence.attempt, item.digest, number)
                self._jobs[key, number] = _EncoderJob(wanted, item)
                self._emit(wanted)
        return not missing

    def _reserve(self, sequence: Sequence, position: int) -> bool:
        try:
            return (not self._is_full or sequence in self._cache.holders) and self._cache.hold(sequence, position)
        except OutOfPages as error:
            failure = AttemptFailed(sequence.attempt, f"{error}; send less, or raise --latent-tokens", cause="media")
            self._post(partial(self._fail, failure))  # later, since the scheduler is in the middle of forming a batch
            return False

    def _start(self, key: tuple[str, int], job: _EncoderJob, data: str) -> None:
        job.output = self._thread.submit(self._encode, data, job.item.input_tokens)
        job.output.add_done_callback(lambda _: self._post(partial(self._finish, key, job)))

    def _encode(self, data: str, tokens: int) -> NDArray[np.float32]:
        assert self._encoder is not None
        began_at = self._clock()
        rows = self._encoder(base64.b64decode(data))
        self._input_s = self._clock() - began_at
        if len(rows) != tokens:
            raise ValueError(f"it made {len(rows)} tokens for {tokens} placeholders")
        return rows

    def _finish(self, key: tuple[str, int], job: _EncoderJob) -> None:
        if self._jobs.get(key) is not job or job.output is None:
            return
        del self._jobs[key]
        if error := job.output.exception():
            self._fail(AttemptFailed(job.wanted.attempt, f"the encoder failed: {first_line(error)}"))
        else:
            self.inputs_encoded += 1
            self._cache.add(key[0], job.item, key[1], job.output.result())

    def _fail(self, failure: AttemptFailed) -> None:
        self._scheduler.remove(failure.attempt)
        self._emit(failure)  # the master answers with an abort, which frees whatever else the attempt holds


@dataclass(frozen=True)
class _AwaitMediaGate:
    """Keeps a sequence from taking KV pages until its media are encoded."""

    prepare: Callable[[], bool]
    is_open: bool = True

    def admits(self, ahead: Container[Sequence]) -> bool:
        return self.prepare()

    def on_admitted(self, table: BlockTable) -> None:
        pass
