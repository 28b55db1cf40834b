"""Chooses each row's experts, as `Routing` defines it."""

import torch
from torch import Tensor

from model_engine.backends.interface import Routing


def route(logits: Tensor, routing: Routing, biases: Tensor | None, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the experts' numbers and their weights, each `[rows, top_k]`."""
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(dim=1)
    merits = scores if biases is None else scores + biases
    if routing.top_groups < routing.groups:
        grouped = merits.view(len(merits), routing.groups, -1)
        worse = _best_first(grouped.topk(2, dim=2).values.sum(dim=2))[:, routing.top_groups :]
        merits = grouped.scatter(1, worse[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    chosen = _best_first(merits)[:, : routing.top_k]
    weights = scores.gather(1, chosen)
    if routing.normalized:
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
    return chosen, weights * routing.scale * (1 if scales is None else scales[chosen])


def _best_first(merits: Tensor) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)
