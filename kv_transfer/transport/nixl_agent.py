"""Registers a ring buffer with NIXL. The receiver's agent reads from the sender's, by RDMA where the hosts have it.

An agent serves one transfer at a time, on that transfer's thread. NIXL's own thread would spin on a core for good, so
both ends drive their agents only while a chunk is on its way.
"""

import logging
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from pydantic import NonNegativeInt

from baton_common.errors import SetupError, first_line
from baton_common.logs import adopt_logger
from model_engine.cache.device_buffers import KvBuffer

POLL_S = 50e-6
_READ_TIMEOUT_S = 60.0


@dataclass(frozen=True, slots=True)
class NixlOffer:
    metadata: str  # in hexadecimal
    address: NonNegativeInt  # of the ring buffer
    gpu: NonNegativeInt = 0  # that holds it, if any does


@cache
def _library() -> Any:
    try:
        import nixl
    except ImportError as error:
        raise SetupError(
            "--kv-transport nixl needs nixl; install it with `pip install 'baton-serve[nixl]'`."
        ) from error
    adopt_logger("nixl")
    logging.getLogger("nixl").setLevel(max(logging.WARNING, logging.root.level))
    return nixl


class NixlAgent:
    def __init__(self, memory: KvBuffer) -> None:
        if isinstance(memory, memoryview):
            self._kind, address, gpu = "DRAM", np.frombuffer(memory, np.uint8).ctypes.data, 0
        else:
            self._kind, (address, gpu) = "VRAM", memory.location
        nixl = _library()
        try:
            self._agent = nixl.nixl_agent(secrets.token_hex(8), nixl.nixl_agent_config(enable_prog_thread=False))
            self._agent.register_memory([(address, len(memory), gpu, "")], self._kind)
        except Exception as error:  # its errors have no common base
            raise SetupError(f"NIXL cannot run here: {first_line(error)}.") from error
        self._memory = memory  # which must outlast the agent
        self.offer = NixlOffer(self._agent.get_agent_metadata().hex(), address, gpu)

    def progress(self) -> None:
        """Without RDMA, a read makes progress only while the memory's owner calls this."""
        self._agent.get_new_notifs()

    @contextmanager
    def reading(self, offer: NixlOffer) -> Iterator[Callable[[int, int], None]]:
        """Yields a function that copies so many bytes at an offset in the peer's buffer to the same place in ours.

        Both must be in the hosts' memory, or both on GPUs.
        """
        peer = self._agent.add_remote_agent(bytes.fromhex(offer.metadata))

        def read(offset: int, size_bytes: int) -> None:
            places = ([(each.address + offset, size_bytes, each.gpu)] for each in (self.offer, offer))
            handle = self._agent.initialize_xfer(
                "READ", *(self._agent.get_xfer_descs(each, self._kind) for each in places), peer
            )
            state, deadline = self._agent.transfer(handle), time.monotonic() + _READ_TIMEOUT_S
            while state == "PROC" and time.monotonic() < deadline:
                time.sleep(POLL_S)
                state = self._agent.check_xfer_state(handle)
            handle.release()
            if state != "DONE":
                raise ConnectionError("NIXL could not read a chunk")

        yield read
        self._agent.remove_remote_agent(peer)
