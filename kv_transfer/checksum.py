"""The checksum of one channel of a transfer, which both ends compute.

Bytes that cross a network are hashed whole. Through shared memory, that would take as long as the copies do. So there
only their `block_sums` are hashed, which a pool's copy can add up on its way. They still change with any one word.
"""

import xxhash

from baton_common.protocol.messages import Transport
from model_engine.cache.device_buffers import KvBuffer
from model_engine.cache.state import BlockSums, block_sums


class ChannelChecksum:
    def __init__(self) -> None:
        self._hash = xxhash.xxh3_128()

    def add(self, transport: Transport, chunk: KvBuffer, sums: BlockSums | None = None) -> None:
        """Both ends of a transfer have the same kind of buffer."""
        if not isinstance(chunk, memoryview):
            self._hash.update(chunk.checksum())
        elif transport == "shm":
            self._hash.update((block_sums(chunk) if sums is None else sums).data)
        else:
            self._hash.update(chunk)

    def hexdigest(self) -> str:
        return self._hash.hexdigest()
