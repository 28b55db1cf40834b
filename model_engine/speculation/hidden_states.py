"""The model's last hidden states at each sequence's latest positions, from which an MTP head drafts.

They are kept on the host and never transferred, so a node has only those that it has computed itself.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from model_engine.execution.model_runner import ModelRunner
from model_engine.scheduling.scheduled_chunk import ScheduledChunk
from model_engine.scheduling.sequence import Sequence

KEPT_POSITIONS = 256


@dataclass
class _Latest:
    rows: deque[NDArray[np.float32]] = field(default_factory=lambda: deque(maxlen=KEPT_POSITIONS))
    stop: int = 0


class HiddenStates:
    def __init__(self) -> None:
        self._latest = WeakKeyDictionary[Sequence, _Latest]()

    def record(self, chunks: list[ScheduledChunk], runner: ModelRunner) -> None:
        """Is called once the runner's latest batch is committed."""
        for chunk, rows in runner.hidden_states(chunks, KEPT_POSITIONS):
            latest, start = self._latest.setdefault(chunk.sequence, _Latest()), chunk.valid_stop - len(rows)
            if not latest.stop - len(latest.rows) <= start <= latest.stop <= chunk.valid_stop:
                latest.rows.clear()
                latest.stop = start
            latest.rows.extend(rows[latest.stop - start :])
            latest.stop = chunk.valid_stop

    def positions(self, sequence: Sequence) -> range:
        latest = self._latest.get(sequence)
        return range(latest.stop - len(latest.rows), latest.stop) if latest else range(0)

    def rows(self, sequence: Sequence, start: int, count: int) -> list[NDArray[np.float32]]:
        first = self.positions(sequence).index(start)
        return list(islice(self._latest[sequence].rows, first, first + count))
