"""Turns a mixture of experts into the kernel calls of `kernels.experts`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from model_engine.backends.cpu.kernels import experts
from model_engine.backends.cpu.matmul_calls import CpuLinear
from model_engine.backends.cpu.packed_file import PackedFileEntry
from model_engine.backends.cpu.program import KernelCall, SymbolicTensor
from model_engine.backends.interface import Activation, ExpertShard, Routing
from model_engine.cache.state import Indices


class GroupedKernelCall(KernelCall):
    """The same matmul call of every expert, as one. It keeps those calls, whose addresses it holds, alive."""

    def __init__(self, calls: Sequence[KernelCall], batches: Indices) -> None:
        self.calls, (function, _, panels, *_) = calls, calls[0].row
        operands, units = np.array([call.operands.address for call in calls]), len(calls) * panels
        super().__init__(
            experts.multiply_grouped, experts.GroupedMatmulArgs(function, operands, panels, batches, units), units=units
        )


@dataclass(frozen=True)
class CpuMixture:
    """Each list has one matmul for each expert, and all in a list are packed alike."""

    shard: ExpertShard
    routing: Routing
    scales: PackedFileEntry | None
    biases: PackedFileEntry | None
    gates: list[CpuLinear]
    ups: list[CpuLinear]  # none if `gates` are whole SwiGLUs
    activate: Activation
    downs: list[CpuLinear]

    def __call__(
        self, x: SymbolicTensor, logits: SymbolicTensor, residual: SymbolicTensor | None = None
    ) -> SymbolicTensor:
        top_k, batches = self.routing.top_k, np.zeros(1 + 3 * len(self.downs), np.int64)
        routes = self._route(logits)
        args = experts.SortArgs(routes.offset, top_k, self.shard.first, len(self.downs), batches)
        x.trace.add(experts.sort_by_expert, args, units=1)

        def from_tokens(matmuls: list[CpuLinear], *, rounds_out: bool = False) -> SymbolicTensor:
            inputs = list(map(cache(partial(_dispatch, routes, top_k)), matmuls[0].inputs(x)))
            return _multiply(matmuls, inputs, batches, rounds_out=rounds_out)

        is_rounded = not self.ups and self.gates[0].takes_bfloat16 and self.downs[0].takes_bfloat16
        inner = from_tokens(self.gates, rounds_out=is_rounded)
        if self.ups:
            inner = self.activate(inner, from_tokens(self.ups))
        results = _multiply(self.downs, self.downs[0].inputs(inner, is_rounded=is_rounded), batches)
        out = residual or x.trace.tensor(results.width)
        rows = experts.SortedRowsArgs(routes.offset, top_k, out.width, out.offset, results.offset, residual is not None)
        x.trace.add(experts.combine, rows, units_per_row=1)
        return out

    def _route(self, logits: SymbolicTensor) -> SymbolicTensor:
        routing, ones = self.routing, np.ones(logits.width, np.float32)
        routes = logits.trace.tensor(3 * routing.top_k)
        args = experts.RouteArgs(
            logits=logits.offset,
            experts=logits.width,
            top_k=routing.top_k,
            sigmoid=routing.sigmoid,
            normalized=routing.normalized,
            scales=np.float32(routing.scale) * (self.scales.array if self.scales else ones),
            biases=self.biases.array if self.biases else 0 * ones,
            groups=routing.groups,
            top_groups=routing.top_groups,
            routes=routes.offset,
        )
        logits.trace.add(experts.route, args, units_per_row=1)
        return routes


def _dispatch(routes: SymbolicTensor, top_k: int, x: SymbolicTensor) -> SymbolicTensor:
    out = x.trace.tensor(x.width, top_k)
    args = experts.SortedRowsArgs(routes.offset, top_k, x.width, x.offset, out.offset)
    x.trace.add(experts.dispatch, args, units_per_row=1)
    return out


def _multiply(
    matmuls: list[CpuLinear], inputs: list[SymbolicTensor], batches: Indices, *, rounds_out: bool = False
) -> SymbolicTensor:
    out = matmuls[0].output(inputs[0], rounds_out=rounds_out)
    for alike in zip(*(matmul.calls(inputs, out, rounds_out=rounds_out) for matmul in matmuls), strict=True):
        out.trace.calls.append(GroupedKernelCall(alike, batches))
    return out
