"""The hash that identifies a prefix's KV. It depends on the tokens and the cache salt, and not on any page size.

Placeholder tokens are the same for every image, so a media item's digest is hashed too, just before its first one.
"""

import hashlib
import struct
from collections.abc import Callable, Sequence

from baton_common.protocol.messages import MediaItem

_DIGITS = 32
_NO_TOKEN = b"\xff" * 4


def prefix_hash(token_ids: Sequence[int], cache_salt: str, media_items: Sequence[MediaItem] = ()) -> str:
    digest = _salted(cache_salt)
    _hash_tokens(digest, token_ids, 0, len(token_ids), media_items)
    return digest.hexdigest()[:_DIGITS]


def kv_salt(cache_salt: str, adapter: int = 0, *, long_rope: bool = False) -> str:
    """The salt under which a request's KV is cached. No `cache_salt` that a client sends gives another adapter's."""
    is_plain = not (adapter or long_rope or cache_salt.startswith("\0"))
    return cache_salt if is_plain else f"\0{adapter} {long_rope} {cache_salt}"


def window_name(page_hash: str) -> str:
    """The cache key of that page in the layers that have a sliding window."""
    return f"{page_hash}~"


def snapshot_name(page_hash: str) -> str:
    """The cache key of a recurrent model's state at the end of that page."""
    return f"{page_hash}+"


def stored_name(name: str) -> str:
    """What a node calls a page or a snapshot in its reports, if it has that in host memory or on disk."""
    return f"{name}@"


def resumable_pages(
    hashes: Sequence[str], is_cached: Callable[[str], bool], page_size: int, window: int | None, *, recurrent: bool
) -> int:
    """How many of these cached pages can be skipped: the window or the snapshot that ends there must be cached too."""
    count, reach = len(hashes), -(-(window - 1) // page_size) if window else 0
    for page in reversed(range(count)):
        if page < count - reach:
            break
        if not is_cached(window_name(hashes[page])):
            count = page
    while recurrent and count and not is_cached(snapshot_name(hashes[count - 1])):
        count -= 1
    return count


class PageHashes:
    """The prefix hash at the end of each full page of one token log, which may grow between calls."""

    def __init__(self, cache_salt: str, media_items: Sequence[MediaItem] = ()) -> None:
        self._cache_salt = cache_salt
        self._media_items = media_items
        self._by_page_size: dict[int, tuple[hashlib._Hash, list[str]]] = {}

    def of(self, token_ids: Sequence[int], page_size: int) -> list[str]:
        if page_size not in self._by_page_size:
            self._by_page_size[page_size] = _salted(self._cache_salt), []
        digest, hashes = self._by_page_size[page_size]
        for start in range(len(hashes) * page_size, len(token_ids) - page_size + 1, page_size):
            _hash_tokens(digest, token_ids, start, start + page_size, self._media_items)
            hashes.append(digest.hexdigest()[:_DIGITS])
        return hashes


def _salted(cache_salt: str) -> "hashlib._Hash":
    return hashlib.sha256(hashlib.sha256(cache_salt.encode()).digest())


def _hash_tokens(
    digest: "hashlib._Hash", token_ids: Sequence[int], start: int, stop: int, media_items: Sequence[MediaItem]
) -> None:
    for item in media_items:
        if start <= (first := item.starts[0]) < stop:
            digest.update(_packed(token_ids[start:first]) + _NO_TOKEN + item.digest.encode())
            start = first
    digest.update(_packed(token_ids[start:stop]))


def _packed(token_ids: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(token_ids)}I", *token_ids)
