"""The name of a prefix's KV. It depends on what was read, and not on how any node pages it."""

import hashlib
import struct
from collections.abc import Sequence

_ID_BYTES, _DIGITS = 4, 32


def prefix_hash(token_ids: Sequence[int], cache_salt: str) -> str:
    digest = _salted(cache_salt)
    digest.update(_packed(token_ids))
    return digest.hexdigest()[:_DIGITS]


class PageHashes:
    """The prefix hash at the end of each full page of one log, which may grow between calls."""

    def __init__(self, cache_salt: str) -> None:
        self._cache_salt = cache_salt
        self._by_page_size: dict[int, tuple[hashlib._Hash, list[str]]] = {}

    def of(self, token_ids: Sequence[int], page_size: int) -> list[str]:
        if page_size not in self._by_page_size:
            self._by_page_size[page_size] = _salted(self._cache_salt), []
        digest, hashes = self._by_page_size[page_size]
        if len(token_ids) // page_size > len(hashes):
            data, page_bytes = _packed(token_ids[len(hashes) * page_size :]), page_size * _ID_BYTES
            for end in range(page_bytes, len(data) + 1, page_bytes):
                digest.update(data[end - page_bytes : end])
                hashes.append(digest.hexdigest()[:_DIGITS])
        return hashes


def _salted(cache_salt: str) -> "hashlib._Hash":
    return hashlib.sha256(hashlib.sha256(cache_salt.encode()).digest())


def _packed(token_ids: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(token_ids)}I", *token_ids)
