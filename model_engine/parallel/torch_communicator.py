"""Ranks that pass tensors through `torch.distributed`.

A stage whose ranks each have a GPU of their own uses NCCL within itself. All else goes through the host's memory,
so any two kinds of device can work together: shared memory for a stage on one host, and otherwise gloo.
A sum is always taken in the order of the ranks: an all-reduce picks its order by where a number lies in the buffer, so
a token's bits would depend on its neighbours.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from baton_common.errors import first_line
from model_engine.backends.interface import Tensor
from model_engine.parallel.communicator import LONGEST_STEP_S, Communicator, RankLost
from model_engine.parallel.shard_layout import ShardLayout
from model_engine.parallel.shared_exchange import SharedExchange

distributed: Any = torch.distributed  # whose classes are not typed

_LONGEST_STEP = timedelta(seconds=LONGEST_STEP_S)
_WITHIN_STAGE, _BETWEEN_STAGES = range(2)  # tags


def create_communicator(layout: ShardLayout, store: Any, host: str, device: str) -> Communicator:
    """Returns once every rank has called it. gloo listens on `host`."""
    with _raising_rank_lost():
        store.set(f"card {layout.rank}", _gpu_id(device))
        all_gpu_ids = [store.get(f"card {rank}") for rank in range(layout.ranks)]  # the store waits longer than gloo
        gpu_ids = {all_gpu_ids[rank] for rank in layout.tp_group} - {b"none"}
        if len(gpu_ids) == layout.tp > 1:
            return _NcclCommunicator(layout, store, host, device)
        if layout.tp > 1 and (exchange := SharedExchange.among(layout.tp_group, layout.rank, store)):
            return _SharedMemoryCommunicator(layout, store, host, exchange)
        return _GlooCommunicator(layout, store, host)


def _gpu_id(device: str) -> str:
    if device.startswith("cuda") and distributed.is_nccl_available():
        with suppress(AssertionError, RuntimeError, ValueError):  # the backend will say what is wrong with it
            return str(torch.cuda.get_device_properties(device).uuid)
    return "none"


class _GlooCommunicator(Communicator):
    def __init__(self, layout: ShardLayout, store: Any, host: str) -> None:
        super().__init__(layout)
        gloo = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._threads, options._timeout = [gloo.create_device(hostname=host)], 1, _LONGEST_STEP
        self._gloo = gloo(distributed.PrefixStore("gloo", store), layout.rank, layout.ranks, options)
        self._others = [rank for rank in layout.tp_group if rank != layout.rank]
        self._sent = defaultdict[int, deque[Any]](deque)

    def sum(self, x: Tensor) -> Tensor:
        with self._communicating():
            own = _on_host(x)
            terms = {rank: np.empty_like(own) if rank in self._others else own for rank in self.layout.tp_group}
            works = [self._receiving(terms[rank], rank, _WITHIN_STAGE) for rank in self._others]
            for work in works + [self._sending(own, rank, _WITHIN_STAGE) for rank in self._others]:
                work.wait()
            with np.errstate(all="ignore"):  # an overflow is noticed later, in the logits
                x[:] = _like(x, reduce(np.add, terms.values()))
        return x

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        with self._communicating():
            if self.layout.tp_rank:
                self._sending(_on_host(x), self.layout.tp_group[0], _WITHIN_STAGE).wait()
                return x
            parts = {rank: np.empty((len(x), widths[rank - self.layout.rank]), np.float32) for rank in self._others}
            for work in [self._receiving(part, rank, _WITHIN_STAGE) for rank, part in parts.items()]:
                work.wait()
            return _like(x, np.hstack([_on_host(x), *parts.values()])) if parts else x

    def send(self, x: NDArray[np.float32], rank: int) -> None:
        with self._communicating():
            (sent := self._sent[rank]).append(self._sending(x.copy(), rank, _BETWEEN_STAGES))
            if len(sent) > self.layout.pp:  # the pipeline holds no more, so the oldest has been received
                sent.popleft().wait()

    def receive(self, shape: tuple[int, int], rank: int) -> NDArray[np.float32]:
        with self._communicating():
            self._receiving(x := np.empty(shape, np.float32), rank, _BETWEEN_STAGES).wait()
        return x

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        with self.communication, _raising_rank_lost():
            yield

    def _sending(self, x: NDArray[np.float32], rank: int, tag: int) -> Any:
        return self._gloo.send([torch.from_numpy(x)], rank, tag)

    def _receiving(self, x: NDArray[np.float32], rank: int, tag: int) -> Any:
        return self._gloo.recv([torch.from_numpy(x)], rank, tag)


class _SharedMemoryCommunicator(_GlooCommunicator):
    def __init__(self, layout: ShardLayout, store: Any, host: str, exchange: SharedExchange) -> None:
        super().__init__(layout, store, host)
        self._exchange, self.exchange_memory = exchange, exchange.memory

    def check_kernel_sums(self) -> None:
        self.communication.total_s += self._exchange.take_kernel_s()

    def sum(self, x: Tensor) -> Tensor:
        with self.communication, np.errstate(all="ignore"):
            for rows, terms in self._exchange.all_gather(_on_host(x), (x.shape[1],) * self.layout.tp):
                x[rows] = _like(x, reduce(np.add, terms))
        return x

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        with self.communication:
            blocks = self._exchange.all_gather(_on_host(x), tuple(widths))
            wholes = [np.hstack(parts) for _, parts in blocks if not self.layout.tp_rank]
            return _like(x, np.vstack(wholes)) if wholes else x


class _NcclCommunicator(_GlooCommunicator):
    """NCCL's calls return before the GPU has run them, so they are timed with the GPU's own events."""

    is_recordable = True

    def __init__(self, layout: ShardLayout, store: Any, host: str, device: str) -> None:
        super().__init__(layout, store, host)
        torch.cuda.set_device(device)
        nccl = distributed.ProcessGroupNCCL
        self._nccl = nccl(
            distributed.PrefixStore(f"nccl {layout.stage}", store), layout.tp_rank, layout.tp, _LONGEST_STEP
        )
        self._timings = deque[tuple[torch.Event, torch.Event]]()

    def sum(self, x: Tensor) -> Tensor:
        """Two terms have only one order. Of more, each rank adds up a part, and then all gather the parts."""
        ranks = self.layout.tp
        with self._timed():
            if ranks == 2:
                self._nccl.allreduce([x]).wait()
                return x
            own = torch.nn.functional.pad(x.flatten(), (0, -x.numel() % ranks))
            self._nccl.alltoall_base(terms := torch.empty_like(own), own, [], []).wait()
            self._nccl._allgather_base(own, reduce(torch.add, terms.view(ranks, -1))).wait()
        return own[: x.numel()].view(x.shape)

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        with self._timed():
            own = torch.nn.functional.pad(x, (0, max(widths) - x.shape[1])).contiguous()
            self._nccl.allgather([parts := [torch.empty_like(own) for _ in widths]], [own]).wait()
        return torch.hstack([part[:, :width] for part, width in zip(parts, widths, strict=True)])

    @contextmanager
    def _timed(self) -> Iterator[None]:
        if torch.cuda.is_current_stream_capturing():  # an event of a graph cannot be asked for its time
            yield
            return
        began, ended = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        with _raising_rank_lost():
            began.record()
            yield
            ended.record()
        self._timings.append((began, ended))
        while self._timings and self._timings[0][1].query():
            began, ended = self._timings.popleft()
            self.communication.total_s += began.elapsed_time(ended) / 1e3


@contextmanager
def _raising_rank_lost() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLost(f"This node has lost one of its ranks ({first_line(error):.200}).") from error


def _on_host(x: Tensor) -> NDArray[np.float32]:
    return np.ascontiguousarray(x if isinstance(x, np.ndarray) else x.cpu().numpy())


def _like(x: Tensor, values: NDArray[np.float32]) -> Tensor:
    return values if isinstance(x, np.ndarray) else torch.from_numpy(values).to(x.device)
