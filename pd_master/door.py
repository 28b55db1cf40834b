"""Counts the requests that are being answered, and turns new ones away once the master is shutting down."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from pd_master.errors import shutting_down


class Door:
    def __init__(self) -> None:
        self.inside = 0
        self._closed = False
        self._empty = asyncio.Event()

    def require_open(self) -> None:
        if self._closed:
            raise shutting_down()

    @contextmanager
    def visit(self) -> Iterator[None]:
        self.require_open()
        self.inside += 1
        try:
            yield
        finally:
            self.inside -= 1
            if self._closed and not self.inside:
                self._empty.set()

    async def close(self) -> None:
        """Returns when the last request has ended."""
        self._closed = True
        if self.inside:
            await self._empty.wait()
