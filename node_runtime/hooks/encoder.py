"""Gets the pictures and sounds of a prompt encoded before it is read.

Nothing happens until a sequence's turn is near, and then only for the clips that its cached prefix does not cover. So
a node that merely goes on from KV never sees a pixel. The pieces come from the master a few at a time, and the encoder
has a thread of its own, so the steps go on meanwhile.
"""

import base64
from collections.abc import Callable, Container
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from baton_common.errors import first_line
from baton_common.protocol.messages import AttemptFailed, EncoderInput, EncoderInputWanted, Generate, MediaItem
from model_engine.cache.block_manager import BlockTable
from model_engine.cache.latents import OutOfPages
from model_engine.scheduling.sequence import Sequence
from node_runtime.hooks.base import NodeHook
from node_runtime.workplace import Workplace

_PIECES_UNDER_WAY = 3


@dataclass(eq=False)
class _EncoderJob:
    wanted: EncoderInputWanted
    clip: MediaItem
    rows: Future[NDArray[np.float32]] | None = None  # once the piece has come


class EncoderHook(NodeHook):
    def __init__(self, workplace: Workplace) -> None:
        super().__init__(workplace)
        self.inputs_encoded = 0
        self._encoder_cache = workplace.engine.encoder_cache
        self._thread = ThreadPoolExecutor(1, "encoder")
        self._jobs: dict[tuple[str, int], _EncoderJob] = {}  # by the clip's key and the piece's number
        self._crowded = False  # a sequence waits for room, so none after it may take any
        self._piece_s = 0.0

    @property
    def backlog_s(self) -> float:
        return self._piece_s * sum(
            1 for holder in self._encoder_cache.holders for _ in self._encoder_cache.missing(holder)
        )

    def accept(self, command: Generate, sequence: Sequence) -> bool:
        """Any of the choices may come to compute the prompt alone, so each gets a gate."""
        for choice in (sequence, *sequence.followers) if command.media_items else ():
            choice.gates.append(_EncoderGate(partial(self._prepare, choice)))
        return False

    def receive(self, piece: EncoderInput) -> None:
        for place, job in self._jobs.items():
            if job.rows is None and job.wanted == EncoderInputWanted(piece.attempt, piece.digest, piece.number):
                self._start(place, job, piece.data)

    def before_step(self) -> None:
        """Lets go of what is not needed any more."""
        self._crowded, live = False, self.scheduler.sequences
        for holder in list(self._encoder_cache.holders):
            if live.get(holder.attempt, {}).get(holder.choice) is not holder or holder.computed >= holder.media_end:
                self._encoder_cache.release(holder)
        for place, job in list(self._jobs.items()):
            if job.wanted.attempt not in live and (job.rows is None or job.rows.cancel()):
                del self._jobs[place]

    def _prepare(self, sequence: Sequence) -> bool:
        cached_tokens = self.scheduler.prefix_cache.cached_tokens(sequence)
        if cached_tokens >= sequence.media_end:
            return True
        if not self._find_room(sequence, cached_tokens):
            self._crowded = True
            return False
        missing = list(self._encoder_cache.missing(sequence))
        for key, clip, number in missing:
            if (key, number) not in self._jobs and len(self._jobs) < _PIECES_UNDER_WAY:
                self._jobs[key, number] = job = _EncoderJob(
                    EncoderInputWanted(sequence.attempt, clip.digest, number), clip
                )
                self.workplace.outbox.add(job.wanted)
        return not missing

    def _find_room(self, sequence: Sequence, position: int) -> bool:
        try:
            return (not self._crowded or sequence in self._encoder_cache.holders) and self._encoder_cache.hold(
                sequence, position
            )
        except OutOfPages as error:
            failure = AttemptFailed(sequence.attempt, f"{error}; send less, or raise --latent-tokens", culprit="media")
            self.workplace.inbox.post(partial(self._fail, failure))  # the scheduler is in the middle of a plan
            return False

    def _start(self, place: tuple[str, int], job: _EncoderJob, data: str) -> None:
        job.rows = self._thread.submit(self._encode, data, job.clip.input_tokens)
        job.rows.add_done_callback(lambda _: self.workplace.inbox.post(partial(self._finish, place, job)))

    def _encode(self, data: str, tokens: int) -> NDArray[np.float32]:
        encoder, began_at = self.workplace.engine.encoder, self.workplace.clock()
        assert encoder is not None
        rows = encoder(base64.b64decode(data))
        self._piece_s = self.workplace.clock() - began_at
        if len(rows) != tokens:
            raise ValueError(f"it makes {len(rows)} tokens of a piece that has {tokens} placeholders")
        return rows

    def _finish(self, place: tuple[str, int], job: _EncoderJob) -> None:
        if self._jobs.get(place) is not job or job.rows is None:
            return
        del self._jobs[place]
        if error := job.rows.exception():
            self._fail(AttemptFailed(job.wanted.attempt, f"the encoder failed: {first_line(error)}"))
        else:
            self.inputs_encoded += 1
            self._encoder_cache.add(place[0], job.clip, place[1], job.rows.result())

    def _fail(self, failure: AttemptFailed) -> None:
        """The master answers with an abort, which frees whatever else the attempt holds."""
        self.scheduler.remove(failure.attempt)
        self.workplace.outbox.add(failure)


@dataclass(frozen=True)
class _EncoderGate:
    prepare: Callable[[], bool]
    is_open: bool = True

    def admits(self, ahead: Container[Sequence]) -> bool:
        return self.prepare()

    def enter(self, table: BlockTable) -> None:
        pass
