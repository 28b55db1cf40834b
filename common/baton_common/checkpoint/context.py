"""How long a context a model's config allows."""

from typing import Any

CONTEXT_NAMES = "max_position_embeddings", "n_positions", "seq_length", "max_seq_len"


def trained_context(config: Any) -> int:
    """Zero if the config does not say. YaRN is often added by hand, without raising the config's context length."""
    tokens = next(filter(None, (getattr(config, name, None) for name in CONTEXT_NAMES)), 0)
    if (rope := _rope(config)).get("rope_type") == "yarn":
        return max(tokens, int((rope["factor"] or 1) * rope["original_max_position_embeddings"]))
    return tokens if isinstance(tokens, int) else 0


def short_context(config: Any) -> int | None:
    """With LongRoPE, the length up to which a sequence uses the short factors."""
    rope = _rope(config)
    return int(rope["original_max_position_embeddings"]) if rope.get("rope_type") == "longrope" else None


def _rope(config: Any) -> dict[str, Any]:
    return getattr(config, "rope_parameters", None) or {}
