"""An all-gather through shared memory, for ranks of one host. It takes microseconds, where gloo takes a millisecond.

Each rank writes its rows into memory of its own, which the others map, and then sends each of them a byte through a
pipe. The byte orders the memory on any CPU, and a rank's death closes its pipes. A rank has two buffers and uses them
in turn. It comes back to the first only after the others have announced their second, and so have read its first.
The cpu kernels have a sum of their own that keeps to the same rules, so a rank may use either.
"""

import mmap
import os
import select
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from io import FileIO
from time import perf_counter
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from baton_common.protocol.codec import MessageCodec
from baton_common.system.memfd import SharedMemoryAddress, open_shared_memory
from model_engine.backends.interface import ExchangeMemory
from model_engine.parallel.communicator import LONGEST_STEP_S, RankLost

Floats: TypeAlias = NDArray[np.float32]

_LOST = "This node has lost one of its ranks (it has ended or fallen silent)."
_BUFFER_FLOATS = 1 << 20  # more than any row has
_BYTES = 2 * 4 * _BUFFER_FLOATS
_SPIN_S = 0.003  # a rank that sleeps is slow to wake, so it does that only after this long


@dataclass(frozen=True)
class _Offer:
    memory: SharedMemoryAddress | None
    pipes: dict[int, int]  # by the rank that reads each


_OFFER = MessageCodec[_Offer](_Offer)


class SharedExchange:
    def __init__(self, own: int, memories: list[Any], incoming: list[FileIO], outgoing: list[FileIO]) -> None:
        self._own, self._outgoing = own, outgoing
        buffers = [np.frombuffer(memory, np.float32).reshape(2, -1) for memory in memories]
        self._parts = lru_cache(16)(partial(_parts, buffers))
        self._incoming = [(pipe, select.poll()) for pipe in incoming]
        for pipe, poller in self._incoming:
            poller.register(pipe, select.POLLIN)
        distances = np.array([each.ctypes.data - buffers[own].ctypes.data for each in buffers]) // buffers[own].itemsize
        reads, writes = (np.array([pipe.fileno() for pipe in pipes]) for pipes in (incoming, outgoing))
        turn, spent_ns, is_lost = np.zeros((3, 1), np.int64)
        waits_ns = round(1e9 * _SPIN_S), round(1e9 * LONGEST_STEP_S)
        self.memory = ExchangeMemory(
            len(buffers), buffers[own], distances, _BUFFER_FLOATS, reads, writes, turn, spent_ns, is_lost, *waits_ns
        )

    @classmethod
    def among(cls, ranks: Sequence[int], own: int, store: Any) -> "SharedExchange | None":
        """All those ranks must call it. They get None unless every one of them can open the memory of all others."""
        others = [rank for rank in ranks if rank != own]
        pipes = {rank: (FileIO(read), FileIO(write, "w")) for rank in others for read, write in [os.pipe()]}
        address = SharedMemoryAddress.create(_BYTES)
        store.set(f"offer {own}", _OFFER.encode(_Offer(address, {rank: pipes[rank][0].fileno() for rank in others})))
        memories, incoming = dict[int, Any](), []
        if address:
            memories[own] = mmap.mmap(address.descriptor, _BYTES)
        for rank in others:
            offer = _OFFER.decode(store.get(f"offer {rank}"))
            if offer.memory and (memory := open_shared_memory(offer.memory, _BYTES)):
                with suppress(OSError):
                    incoming.append(FileIO(f"/proc/{offer.memory.pid}/fd/{offer.pipes[own]}"))
                    memories[rank] = memory
        store.set(f"opened {own}", str(len(memories)))
        counts = [int(store.get(f"opened {rank}")) for rank in ranks]
        if address:
            os.close(address.descriptor)
        for read, _ in pipes.values():
            read.close()
        if min(counts) < len(ranks):
            return None
        return cls(ranks.index(own), [memories[rank] for rank in ranks], incoming, [pipe for _, pipe in pipes.values()])

    def all_gather(self, x: Floats, widths: tuple[int, ...]) -> Iterator[tuple[slice, list[Floats]]]:
        """Yields some rows at a time, with every rank's part of them. The parts are valid only until the next."""
        at_once = _BUFFER_FLOATS // max(widths)
        for first in range(0, len(x), at_once):
            self.memory.turn[0] = turn = 1 - int(self.memory.turn[0])
            rows = slice(first, first + at_once)
            parts = self._parts(turn, min(at_once, len(x) - first), widths)
            parts[self._own][:] = x[rows]
            self._meet()
            yield rows, parts

    def take_kernel_s(self) -> float:
        """The time in kernels' sums since this was last called. A kernel cannot raise an error, so this does."""
        if self.memory.is_lost[0]:
            raise RankLost(_LOST)
        spent_ns, self.memory.spent_ns[0] = int(self.memory.spent_ns[0]), 0
        return spent_ns / 1e9

    def _meet(self) -> None:
        for pipe in self._outgoing:
            try:
                pipe.write(b"+")
            except BrokenPipeError as error:
                raise RankLost(_LOST) from error
        sleep_at = perf_counter() + _SPIN_S
        for pipe, poller in self._incoming:
            while not (is_ready := poller.poll(0)) and perf_counter() < sleep_at:
                os.sched_yield()
            if not ((is_ready or poller.poll(1000 * LONGEST_STEP_S)) and pipe.read(1)):
                raise RankLost(_LOST)


def _parts(buffers: list[Floats], turn: int, rows: int, widths: tuple[int, ...]) -> list[Floats]:
    return [each[turn, : rows * width].reshape(rows, width) for each, width in zip(buffers, widths, strict=True)]
