"""Copies entries between one rank's pool and its tiers, on threads of their own.

Saving is write-through: an entry is queued when it enters the prefix cache, so a crash loses only the last moments.
The queue holds no bytes and pins no page. Instead, the step loop withdraws an entry before it reuses the cell, and the
saver drops what it has read if that has happened meanwhile. So a slow disk delays nothing, and only saves less.

A load writes into cells that the step loop holds for it. Once `cancel_load` has returned, it writes no more.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import NamedTuple, NoReturn, TypeAlias

import numpy as np

from baton_common.protocol.prefix_hash import snapshot_name, window_name
from baton_common.settings import NodeSettings
from kv_transfer.manifest import KvChunkLayout
from kv_transfer.tiers.disk import DiskTier
from kv_transfer.tiers.tier import HostTier, KvTier
from model_engine.cache.kv_pool import KvStorage

Job: TypeAlias = Callable[[], None]
Worker: TypeAlias = Callable[[Job], None]  # runs jobs in the background, in their order

_ALIGNMENT_BYTES = 64  # which spares the CPU's page copier a second copy
_ENTRIES_PER_NOTICE = 64
_COMMITTED_BYTES = 512 << 20


class KvEntry(NamedTuple):
    name: str
    cell: int  # the number of its page or slot, in the pool that the name's suffix stands for


@dataclass(frozen=True)
class _OneCell:
    """A block table whose first page and whose slot are the same number."""

    slot: int

    @property
    def pages(self) -> list[int]:
        return [self.slot]

    window_pages = pages


def worker_thread(name: str) -> Worker:
    """A daemon, unlike an executor's threads, so that a disk which hangs cannot keep the process from ending."""
    jobs = SimpleQueue[Job]()

    def run() -> NoReturn:
        while True:
            jobs.get()()

    threading.Thread(target=run, name=name, daemon=True).start()
    return jobs.put


def open_tiers(settings: NodeSettings, key: str, rank: int, pool: KvStorage) -> list[KvTier]:
    """Returns the fastest first. `key` names the weights and the numerics class, and this adds the entries' shape."""
    tiers: list[KvTier] = [HostTier(int(settings.kv_host_gb * 1e9 / settings.ranks))] if settings.kv_host_gb else []
    if settings.kv_cache_dir is not None:
        shaped_key = f"{key} {rank} {pool.page_size} {list(pool.stores)}"
        tiers.append(DiskTier(settings.kv_cache_dir.expanduser(), shaped_key, int(settings.kv_cache_gb * 1e9)))
    return tiers


class RankKvTiers:
    """The step loop calls its methods. They return at once, and their callbacks run on other threads."""

    def __init__(
        self, pool: KvStorage, tiers: Sequence[KvTier], start_worker: Callable[[str], Worker] = worker_thread
    ) -> None:
        self.on_stored: Callable[[list[str]], None] = lambda names: None
        self._pool, self._tiers = pool, tiers
        self._saver, self._finder, self._loader = map(start_worker, ("kv-saver", "kv-finder", "kv-loader"))
        self._pages, self._window_pages, self._slot = (
            KvChunkLayout(spec for spec in pool.stores if (spec.kind, spec.window is not None) == kind)
            for kind in (("pages", False), ("pages", True), ("slot", False))
        )
        self._save_buffer, self._load_buffer = self._new_buffer(), self._new_buffer()
        self._unsaved: dict[str, KvEntry] = {}
        self._is_saving = False
        self._loads: set[int] = set()
        self._save_lock, self._load_lock = threading.Lock(), threading.Lock()

    @property
    def capacity(self) -> int:
        """About how many entries the largest tier holds."""
        sizes = [size for layout in (self._pages, self._window_pages) if (size := self._entry_bytes(layout))]
        return max(tier.limit_bytes for tier in self._tiers) * max(1, len(sizes)) // max(1, sum(sizes))

    def commit_memory(self, pool_pages: int) -> None:
        """Writes to the first pages of a pool that is still unused. Touching new memory costs more than a load does."""
        layout, blank = self._pages, self._load_buffer[: self._entry_bytes(self._pages)]
        for page in range(min(pool_pages, _COMMITTED_BYTES // len(blank)) if layout.paged else 0):
            self._pool.write_positions(layout.paged, _OneCell(page), range(self._pool.page_size), blank)

    def announce_stored(self) -> None:
        """Passes what the tiers have from earlier to `on_stored`."""
        self._saver(lambda: self.on_stored([name for tier in self._tiers for name in tier.names()]))

    def find(self, names: list[str], on_found: Callable[[set[str]], None]) -> None:
        self._finder(lambda: on_found({name for name in names if any(name in tier for tier in self._tiers)}))

    def save(self, entries: Sequence[KvEntry]) -> None:
        """Those that a tier has already are only marked as used there."""
        with self._save_lock:
            self._unsaved |= {entry.name: self._unsaved.pop(entry.name, entry) for entry in entries}
            if not self._is_saving:
                self._is_saving = True
                self._saver(self._save_some)

    def cancel_save(self, name: str) -> None:
        with self._save_lock:
            self._unsaved.pop(name, None)

    def load(self, number: int, entries: Sequence[KvEntry], on_loaded: Callable[[int], None]) -> None:
        """`on_loaded` gets the number of entries that were loaded, which are the first ones."""

        def run() -> None:
            failed = (index for index, entry in enumerate(entries) if not self._load_entry(number, entry))
            count = next(failed, len(entries))
            self.cancel_load(number)
            on_loaded(count)

        self._loads.add(number)
        self._loader(run)

    def cancel_load(self, number: int) -> None:
        with self._load_lock:
            self._loads.discard(number)

    def _save_some(self) -> None:
        stored = list[str]()
        while len(stored) < _ENTRIES_PER_NOTICE and (entry := self._next_unsaved()):
            if self._save_entry(entry):
                stored.append(entry.name)
        if stored:
            self.on_stored(stored)
        if entry:
            self._saver(self._save_some)

    def _next_unsaved(self) -> KvEntry | None:
        with self._save_lock:
            self._is_saving = bool(self._unsaved)
            return next(iter(self._unsaved.values()), None)

    def _save_entry(self, entry: KvEntry) -> bool:
        layout, data = self._layout_of(entry.name, self._save_buffer)
        lacking = [tier for tier in self._tiers if not tier.touch(entry.name)]
        if lacking and layout.recurrent:
            self._pool.read_slot(_OneCell(entry.cell)).read(layout.recurrent, data)
        elif lacking and layout.paged:
            self._pool.read_positions(layout.paged, _OneCell(entry.cell), range(self._pool.page_size), data)
        with self._save_lock:
            if self._unsaved.get(entry.name) is not entry:  # the cell may have been reused while it was read
                return False
            del self._unsaved[entry.name]
        return sum(not tier.put(entry.name, data) for tier in lacking) < len(self._tiers)

    def _load_entry(self, number: int, entry: KvEntry) -> bool:
        layout, data = self._layout_of(entry.name, self._load_buffer)
        if number not in self._loads or not any(tier.get(entry.name, data) for tier in self._tiers):
            return False
        with self._load_lock:
            if number not in self._loads:
                return False
            if layout.recurrent:
                self._pool.write_slot(layout.recurrent, _OneCell(entry.cell), data)
            elif layout.paged:
                self._pool.write_positions(layout.paged, _OneCell(entry.cell), range(self._pool.page_size), data)
        return True

    def _layout_of(self, name: str, buffer: memoryview) -> tuple[KvChunkLayout, memoryview]:
        """Returns the states that an entry of that name has, and as much of the buffer as they fill."""
        layout = {window_name(""): self._window_pages, snapshot_name(""): self._slot}.get(name[-1], self._pages)
        return layout, buffer[: self._entry_bytes(layout)]

    def _entry_bytes(self, layout: KvChunkLayout) -> int:
        return layout.slot_bytes + self._pool.page_size * layout.position_bytes

    def _new_buffer(self) -> memoryview:
        size_bytes = max(map(self._entry_bytes, (self._pages, self._window_pages, self._slot)))
        memory = np.zeros(size_bytes + _ALIGNMENT_BYTES, np.uint8)
        return memory[-memory.ctypes.data % _ALIGNMENT_BYTES :].data
