"""Turns an attention layer into kernel calls: one that stores the step's KV, and two that attend."""

from baton_common.settings import CpuIsa
from model_engine.backends.batch import Batch
from model_engine.backends.cpu.isa import kernel_module
from model_engine.backends.cpu.kernels import blocked_attention, paged_kv
from model_engine.backends.cpu.packed_file import PackedFileEntry
from model_engine.backends.cpu.program import SymbolicTensor
from model_engine.backends.cpu.stores import CpuPagedKvStore
from model_engine.backends.interface import AttentionOptions, Layer
from model_engine.cache.state import LayerCacheSpec
from model_engine.weights import WeightPrecision

_NO_WINDOW = 1 << 62


def attention_layer(
    isa: CpuIsa,
    state: LayerCacheSpec,
    heads: int,
    page_size: int,
    options: AttentionOptions,
    sinks: PackedFileEntry | None = None,
    distance_biases: PackedFileEntry | None = None,
) -> Layer:
    kv_heads, head_dim = state.shape[1], state.head_dim * (1 + options.latent)
    kernel = kernel_module("attention", isa, WeightPrecision.BFLOAT16).attend

    def attend(qkv: SymbolicTensor, batch: Batch) -> SymbolicTensor:
        store, out = batch.stores[state], qkv.trace.tensor(heads * head_dim)
        assert isinstance(store, CpuPagedKvStore)
        args = paged_kv.AttentionArgs(
            keys=store.keys,
            values=store.values,
            qkv=qkv.offset,
            width=qkv.width,
            is_int8=state.dtype == "int8",
            kv_heads=kv_heads,
            head_dim=head_dim,
            page_size=page_size,
            group=heads // kv_heads,
            window=state.window or _NO_WINDOW,
            kind=state.window is not None,
            scale=float(options.scale or head_dim**-0.5),
            soft_cap=float(options.soft_cap or 0),
            sinks=sinks.array if sinks else 0,
            has_sinks=sinks is not None,
            distance_biases=distance_biases.array if distance_biases else 0,
            reach=distance_biases.array.shape[1] // 2 if distance_biases else 0,
            bidirectional=options.bidirectional,
            latent=options.latent,
            out=out.offset,
            partials=qkv.trace.scratch(blocked_attention.partials_size(heads, head_dim)),
            amx=isa is CpuIsa.AMX,
        )
        if options.stores_kv:
            # A latent is stored as a key and a value, which follow twice as many queries of that size.
            stored = args._replace(head_dim=state.head_dim, group=2 * heads) if options.latent else args
            qkv.trace.add(paged_kv.store_kv, stored, units_per_row=kv_heads)
        qkv.trace.add(kernel, args, units_per_row=kv_heads * blocked_attention.SPLITS)
        qkv.trace.add(blocked_attention.merge_splits, args, units=heads)
        return out

    return attend
