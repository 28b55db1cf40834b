"""A mixture of experts in the place of an MLP. The ranks of a stage each hold some whole experts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from model_engine.backends.interface import ActivationKind, ExpertShard, ExpertWeights, Linear, Mixture, Routing
from model_engine.models.layers import Mlp, activation_of, mlp_input_scope
from model_engine.models.scope import WeightScope
from model_engine.weights.weight import TransposeTransform, WeightSpec

ExpertFinder: TypeAlias = Callable[[int], ExpertWeights]


def sparse_mlp(config: Any, scope: WeightScope, count: int, inner: int, routing: Routing, router: str = "gate") -> Mlp:
    logits = router_linear(scope, scope.weight(router, count, config.hidden_size))
    mix = mixture(scope, count, routing, expert_finder(config, scope, count, inner), activation_of(config))
    return lambda x, residual: mix(x, logits(x), residual)


def router_linear(scope: WeightScope, weight: WeightSpec) -> Linear:
    """A router is tiny, and a small error in it picks another expert, so it is never rounded."""
    return scope.backend.linear(replace(weight, is_exact=True))


def mixture(
    scope: WeightScope, count: int, routing: Routing, find: ExpertFinder, kind: ActivationKind, limit: float = 0.0
) -> Mixture:
    own = scope.layout.divide(count, "experts")
    shard = ExpertShard([find(number) for number in own], own.start, count, kind, limit)
    return scope.summed(scope.backend.experts(shard, routing))


def expert_finder(config: Any, scope: WeightScope, count: int, inner: int) -> ExpertFinder:
    """A checkpoint has three matrices for each expert, or two stacks: gates above ups, and downs.

    Qwen3-VL is published with the stacked matrices transposed, and its fine-tunes may have them either way.
    """
    hidden, inputs = config.hidden_size, mlp_input_scope(config, scope)
    gate, up, down = ("w1", "w3", "w2") if scope.has("experts.0.w1") else ("gate_proj", "up_proj", "down_proj")
    if scope.has(f"experts.0.{gate}"):
        return lambda number: ExpertWeights(
            inputs.weight(f"experts.{number}.{gate}", inner, hidden),
            inputs.weight(f"experts.{number}.{up}", inner, hidden),
            scope.weight(f"experts.{number}.{down}", hidden, inner),
        )
    is_granite = scope.has("input_linear")
    both = inputs.tensor("input_linear.weight" if is_granite else "experts.gate_up_proj", count, 2 * inner, hidden)
    downs = scope.tensor("output_linear.weight" if is_granite else "experts.down_proj", count, hidden, inner)
    views = []
    if all(scope.names.get(each.name) == (count, *each.shape[:0:-1]) for each in (both, downs)):
        both, downs = (replace(each, stored_shape=scope.names[each.name]) for each in (both, downs))
        views = [TransposeTransform()]

    def find(number: int) -> ExpertWeights:
        gate_up, down = (each.at(number).viewed(*views) for each in (both, downs))
        return ExpertWeights(gate_up.rows(range(inner)), gate_up.rows(range(inner, 2 * inner)), down)

    return find
