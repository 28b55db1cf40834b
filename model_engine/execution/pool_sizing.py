"""Chooses the number of KV pages and state slots from the memory that the weights leave."""

from collections.abc import Sequence
from typing import NamedTuple

from baton_common.errors import SetupError
from baton_common.settings import GPU_CHUNK_TOKENS, GPU_UTILIZATION, NodeSettings
from model_engine.backends.interface import DeviceMemory
from model_engine.cache.sliding_window import most_window_pages
from model_engine.cache.state import LayerCacheSpec

DRIVER_BYTES = 512 << 20  # what a process takes of a GPU before its first tensor
WORKSPACE_BYTES = 512 << 20  # for the graphs, a step's activations, and the logits of the default number of sequences
_LOGITS_BYTES, _MOST_SAMPLED_ROWS = 2 << 20, 1024  # a further one has two rows of the largest vocabularies
_AMPLE_TOKENS = 8192
_MAX_EMPTY_PAGES = 1 << 18  # where every layer slides, the other pool has only numbers
_SLOTS_SHARE = 0.5  # the most of the pool that recurrent state may take
_WINDOWS_SHARE = 0.5  # of a small pool, the part for sliding layers, unless one longest sequence needs less of the rest


class KvPoolSize(NamedTuple):
    pages: int
    slots: int
    window_pages: int = 0  # for the layers that have a sliding window

    def count_for(self, spec: LayerCacheSpec) -> int:
        return self.slots if spec.kind == "slot" else self.window_pages if spec.window else self.pages


def pool_size(
    settings: NodeSettings,
    state: Sequence[LayerCacheSpec],
    max_model_len: int,
    weight_bytes: int,
    memory: DeviceMemory,
    step_tokens: int = GPU_CHUNK_TOKENS,
) -> KvPoolSize:
    """`step_tokens` is the most that a sequence computes before a sliding window frees any of its pages."""
    token_bytes, slot_bytes = (sum(each.size_bytes for each in state if each.kind == k) for k in ("pages", "slot"))
    window_bytes = settings.page_size * sum(each.size_bytes for each in state if each.window)
    page_bytes = settings.page_size * token_bytes - window_bytes
    if memory.total_bytes is None:
        usable_bytes, share, flag = memory.free_bytes, settings.kv_memory_fraction, ""
    else:
        ample_bytes = weight_bytes + (2 * (settings.kv_tokens or 0) or ample_tokens(max_model_len)) * token_bytes
        usable_bytes, share = _usable_gpu_bytes(settings, memory, ample_bytes), 1.0
        flag = ", raise --gpu-memory-utilization, put fewer nodes on this GPU, or span several with --tp"
    left_bytes = usable_bytes - weight_bytes
    slots = settings.max_num_seqs
    if slot_bytes:
        slots = max(1, min(slots, int(left_bytes * share * _SLOTS_SHARE) // slot_bytes))
    context_pages, window = -(-max_model_len // settings.page_size), max([0, *(each.window or 0 for each in state)])
    one_window = most_window_pages(window, settings.page_size, step_tokens) if window else 0
    if settings.kv_tokens is not None:
        pages = -(-settings.kv_tokens // settings.page_size)
        window_pages = min(pages, slots * one_window)
    else:
        budget_bytes = int(left_bytes * share) - slots * slot_bytes
        pages = budget_bytes // (page_bytes + window_bytes or 1)
        if window and pages > one_window:  # then the sliding layers need fewer pages than the others
            for_windows = max(int(budget_bytes * _WINDOWS_SHARE), budget_bytes - context_pages * page_bytes)
            for_windows = max(
                one_window * window_bytes, min(for_windows, min(pages, slots * one_window) * window_bytes)
            )
            pages = (budget_bytes - for_windows) // page_bytes if page_bytes else max(context_pages, _MAX_EMPTY_PAGES)
        pages = max(1, min(slots * context_pages, pages))
        window_pages = max(1, min(pages, (budget_bytes - pages * page_bytes) // window_bytes)) if window else 0
    if (pool_bytes := pages * page_bytes + window_pages * window_bytes + slots * slot_bytes) > left_bytes:
        advice = "lower --kv-tokens" if page_bytes + window_bytes + slot_bytes <= left_bytes else "use a smaller model"
        raise SetupError(
            f"Too little memory: the weights need {describe_size(weight_bytes)} and the KV pool "
            f"{describe_size(pool_bytes)}, but {describe_size(usable_bytes)} is free; {advice}{flag}."
        )
    return KvPoolSize(pages, slots, window_pages)


def ample_tokens(max_model_len: int) -> int:
    """The KV tokens that a node must be left with before it shares its GPU with another."""
    return 2 * min(max_model_len, _AMPLE_TOKENS)


def _usable_gpu_bytes(settings: NodeSettings, memory: DeviceMemory, ample_bytes: int) -> int:
    """Without --gpu-memory-utilization, a node leaves half the GPU to a second one if its own half is ample."""

    def usable_bytes(share: float) -> int:
        own_bytes = int(share * (memory.total_bytes or 0)) - DRIVER_BYTES - memory.taken_bytes
        return max(0, min(own_bytes + others_bytes, memory.free_bytes) - workspace_bytes)

    further_rows = max(0, min(settings.max_num_seqs, _MOST_SAMPLED_ROWS) - NodeSettings.max_num_seqs)
    workspace_bytes = WORKSPACE_BYTES + _LOGITS_BYTES * further_rows
    others_bytes = memory.shareable_bytes - memory.shareable_bytes // settings.weight_sharers
    utilization = settings.gpu_memory_utilization
    if utilization is None:
        utilization = GPU_UTILIZATION / 2 if usable_bytes(GPU_UTILIZATION / 2) >= ample_bytes else GPU_UTILIZATION
    return usable_bytes(utilization)


def describe_size(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:,.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.1f} MB"
