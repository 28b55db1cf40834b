"""Passes tensors between ranks. This base class is for a node of one rank, which has none to pass."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from model_engine.backends.interface import ExchangeMemory, Tensor
from model_engine.parallel.shard_layout import ShardLayout

LONGEST_STEP_S = 300.0  # a rank that keeps another waiting for longer is lost


class RankLost(Exception):
    """Another rank has died or fallen silent, so the node cannot go on. The message is one sentence."""


class Stopwatch:
    def __init__(self) -> None:
        self.total_s = 0.0

    def __enter__(self) -> None:
        self._began_at = perf_counter()

    def __exit__(self, *_: object) -> None:
        self.total_s += perf_counter() - self._began_at


class Communicator:
    is_recordable = False  # whether a CUDA graph can replay `sum`
    exchange_memory: ExchangeMemory | None = None  # through which a CPU kernel may do what `sum` does

    def __init__(self, layout: ShardLayout = ShardLayout()) -> None:  # noqa: B008
        self.layout = layout
        self.communication = Stopwatch()  # waiting for another rank included

    def sum(self, x: Tensor) -> Tensor:
        """All-reduces over the stage's ranks, in place on a CPU. All of them get the same bits."""
        return x

    def check_kernel_sums(self) -> None:
        """Counts their time, and raises `RankLost` if one failed. Call it before their results are used."""

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Gives the stage's first rank the columns of all, side by side."""
        return x

    def send(self, x: NDArray[np.float32], rank: int) -> None:
        """Sends activations to a rank of another stage, without waiting for it."""
        raise NotImplementedError

    def receive(self, shape: tuple[int, int], rank: int) -> NDArray[np.float32]:
        raise NotImplementedError
