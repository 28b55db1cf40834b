"""Memory on a GPU in which chunks of KV can wait between two pools, so that they never pass through the host."""

from collections.abc import Callable
from typing import Protocol, Self, TypeAlias


class DeviceBuffer(Protocol):
    """Bytes, which are sliced like a `memoryview`."""

    @property
    def name(self) -> str | None:
        """By which the other processes of this host can open it, if it is shared."""

    @property
    def location(self) -> tuple[int, int]:
        """Its address, and the number of its GPU."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice) -> Self: ...

    def checksum(self) -> bytes: ...

    def to_host(self) -> memoryview: ...

    def fill(self, data: memoryview) -> None: ...


class DeviceBuffers(Protocol):
    def create(self, size_bytes: int, *, is_shared: bool) -> DeviceBuffer | None:
        """Returns None if the GPU has no such memory left."""

    def open(self, name: str, size_bytes: int) -> DeviceBuffer | None:
        """Maps another process's buffer for reading, or returns None if it is out of reach."""

    def pin(self, memory: memoryview) -> Callable[[], None]:
        """Speeds up copies between the GPU and that memory of the host. Returns a function that undoes that."""


KvBuffer: TypeAlias = memoryview | DeviceBuffer
