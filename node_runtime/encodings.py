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

from common.errors import first_line
from common.messages import Clip, Continue, Failed, Piece, Wanted
from model_engine.cache.block_table import BlockTable
from model_engine.cache.latents import OutOfPages
from model_engine.sequence import Sequence
from node_runtime.duty import Duty
from node_runtime.workplace import Workplace

_PIECES_UNDER_WAY = 3


@dataclass(eq=False)
class _Job:
    wanted: Wanted
    clip: Clip
    rows: Future[NDArray[np.float32]] | None = None  # once the piece has come


class Encodings(Duty):
    def __init__(self, workplace: Workplace) -> None:
        super().__init__(workplace)
        self.pieces_encoded = 0
        self._latents = workplace.engine.latents
        self._thread = ThreadPoolExecutor(1, "encoder")
        self._jobs: dict[tuple[str, int], _Job] = {}  # by the clip's key and the piece's number
        self._crowded = False  # a sequence waits for room, so none after it may take any
        self._piece_s = 0.0

    @property
    def backlog_s(self) -> float:
        return self._piece_s * sum(1 for holder in self._latents.holders for _ in self._latents.missing(holder))

    def accept(self, order: Continue, sequence: Sequence) -> bool:
        """Any of the choices may come to compute the prompt alone, so each gets a gate."""
        for choice in (sequence, *sequence.followers) if order.clips else ():
            choice.gates.append(_Gate(partial(self._prepare, choice)))
        return False

    def receive(self, piece: Piece) -> None:
        for place, job in self._jobs.items():
            if job.rows is None and job.wanted == Wanted(piece.attempt, piece.digest, piece.number):
                self._start(place, job, piece.data)

    def before_step(self) -> None:
        """Lets go of what is not needed any more."""
        self._crowded, live = False, self.scheduler.sequences
        for holder in list(self._latents.holders):
            if live.get(holder.attempt, {}).get(holder.choice) is not holder or holder.computed >= holder.clips_end:
                self._latents.release(holder)
        for place, job in list(self._jobs.items()):
            if job.wanted.attempt not in live and (job.rows is None or job.rows.cancel()):
                del self._jobs[place]

    def _prepare(self, sequence: Sequence) -> bool:
        cached_tokens = self.scheduler.reuse.cached_tokens(sequence)
        if cached_tokens >= sequence.clips_end:
            return True
        if not self._find_room(sequence, cached_tokens):
            self._crowded = True
            return False
        missing = list(self._latents.missing(sequence))
        for key, clip, number in missing:
            if (key, number) not in self._jobs and len(self._jobs) < _PIECES_UNDER_WAY:
                self._jobs[key, number] = job = _Job(Wanted(sequence.attempt, clip.digest, number), clip)
                self.workplace.outbox.add(job.wanted)
        return not missing

    def _find_room(self, sequence: Sequence, position: int) -> bool:
        try:
            return (not self._crowded or sequence in self._latents.holders) and self._latents.hold(sequence, position)
        except OutOfPages as error:
            failure = Failed(sequence.attempt, f"{error}; send less, or raise --latent-tokens", culprit="media")
            self.workplace.inbox.post(partial(self._fail, failure))  # the scheduler is in the middle of a plan
            return False

    def _start(self, place: tuple[str, int], job: _Job, data: str) -> None:
        job.rows = self._thread.submit(self._encode, data, job.clip.piece_tokens)
        job.rows.add_done_callback(lambda _: self.workplace.inbox.post(partial(self._finish, place, job)))

    def _encode(self, data: str, tokens: int) -> NDArray[np.float32]:
        encoder, began_at = self.workplace.engine.encoder, self.workplace.clock()
        assert encoder is not None
        rows = encoder(base64.b64decode(data))
        self._piece_s = self.workplace.clock() - began_at
        if len(rows) != tokens:
            raise ValueError(f"it makes {len(rows)} tokens of a piece that has {tokens} placeholders")
        return rows

    def _finish(self, place: tuple[str, int], job: _Job) -> None:
        if self._jobs.get(place) is not job or job.rows is None:
            return
        del self._jobs[place]
        if error := job.rows.exception():
            self._fail(Failed(job.wanted.attempt, f"the encoder failed: {first_line(error)}"))
        else:
            self.pieces_encoded += 1
            self._latents.add(place[0], job.clip, place[1], job.rows.result())

    def _fail(self, failure: Failed) -> None:
        """The master answers with an abort, which frees whatever else the attempt holds."""
        self.scheduler.remove(failure.attempt)
        self.workplace.outbox.add(failure)


@dataclass(frozen=True)
class _Gate:
    prepare: Callable[[], bool]
    is_open: bool = True

    def admits(self, ahead: Container[Sequence]) -> bool:
        return self.prepare()

    def enter(self, table: BlockTable) -> None:
        pass
