"""Model families. Each file holds one family's mathematics, written against the backend interface."""

from importlib.util import find_spec

from baton_common.checkpoint import Checkpoint
from baton_common.checkpoint.pooling import ENCODER_TYPES
from baton_common.errors import UnsupportedModel
from model_engine.backends.gpus import INSTALL_TORCH
from model_engine.models import (
    bert,
    deepseek_v3,
    gemma3,
    gemma4,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    llama,
    mistral,
    mixtral,
    olmo2,
    phi3,
    qwen2,
    qwen2_audio,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_vl,
    smollm3,
    smolvlm,
)
from model_engine.models.headless import HeadlessDecoder
from model_engine.models.interface import ModelFamily

# By the config's `model_type`.
_FAMILIES: dict[str, ModelFamily] = {
    "deepseek_v3": deepseek_v3,
    **dict.fromkeys(["gemma2", "gemma3", "gemma3_text"], gemma3),
    **dict.fromkeys(["gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"], gemma4),
    "gpt2": gpt2,
    "gpt_neox": gpt_neox,
    "gpt_oss": gpt_oss,
    **dict.fromkeys(["granite", "granitemoe"], granite),
    "llama": llama,
    "mistral": mistral,
    "mixtral": mixtral,
    "olmo2": olmo2,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen2_audio": qwen2_audio,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    **dict.fromkeys(["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"], qwen3_5),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe"], qwen3_vl),
    "smollm3": smollm3,
    **dict.fromkeys(["idefics3", "smolvlm"], smolvlm),
}
_RERANKING_FAMILIES: dict[str, ModelFamily] = dict.fromkeys(ENCODER_TYPES, bert)
_EMBEDDING_FAMILIES: dict[str, ModelFamily] = _RERANKING_FAMILIES | {
    name: HeadlessDecoder(_FAMILIES[name]) for name in ("llama", "mistral", "qwen2", "qwen3")
}


def model_family(checkpoint: Checkpoint) -> ModelFamily | None:
    """The module that runs this checkpoint, or None if its class in `transformers` must.

    Only the config is read, so a refusal costs no download.
    """
    if checkpoint.gguf_file and (problem := checkpoint.raw_config.get("obstacle")):
        raise UnsupportedModel(f"Cannot use {checkpoint.name}: {problem}.")
    if unreadable := checkpoint.quantization_marks:
        raise UnsupportedModel(f"{checkpoint.name} uses {' and '.join(unreadable)}, which Baton does not implement.")
    model_type = str(checkpoint.raw_config.get("model_type"))
    if (family := _pooling_family(checkpoint, model_type) if checkpoint.pooling else _FAMILIES.get(model_type)) is None:
        if problem := _why_not_transformers(checkpoint):
            raise UnsupportedModel(f"{describe_gap(checkpoint)}, and it cannot run through transformers: {problem}.")
        return None
    options = family.options(checkpoint.config).items()
    if refused := [f"{name}={value}" for name, (value, implemented) in options if value not in implemented]:
        raise UnsupportedModel(f"{checkpoint.name} uses {' and '.join(refused)}, which Baton does not implement.")
    return family


def may_need_transformers(checkpoint: Checkpoint) -> bool:
    """This is known without importing that library."""
    has_family = checkpoint.gguf_file or checkpoint.pooling or str(checkpoint.raw_config.get("model_type")) in _FAMILIES
    return not has_family


def describe_gap(checkpoint: Checkpoint) -> str:
    model_type = checkpoint.raw_config.get("model_type")
    return f"{checkpoint.name} has the architecture {model_type!r}, which Baton has no file for"


def _pooling_family(checkpoint: Checkpoint, model_type: str) -> ModelFamily:
    name, reranks = checkpoint.name, checkpoint.task == "rerank"
    families = _RERANKING_FAMILIES if reranks else _EMBEDDING_FAMILIES
    if model_type not in families:
        known = f"Baton {checkpoint.task}s only with {', '.join(families)}"
        raise UnsupportedModel(f"{name} has the architecture {model_type!r}, and {known}.")
    if any(each.startswith("AutoModel") for each in checkpoint.raw_config.get("auto_map") or ()):
        raise UnsupportedModel(f"{name} has code of its own, which may compute something else than {model_type} does.")
    if reranks and (labels := checkpoint.config.num_labels) != 1:
        raise UnsupportedModel(f"{name} is a classifier with {labels} labels, and a reranker has one.")
    return families[model_type]


def _why_not_transformers(checkpoint: Checkpoint) -> str | None:
    from transformers import CONFIG_MAPPING

    if str(checkpoint.raw_config.get("model_type")) not in CONFIG_MAPPING:
        return "this version of that library does not know it"
    if checkpoint.quantization:
        return "its weights are quantized"
    if find_spec("torch") is None:
        return f"that needs torch; {INSTALL_TORCH}"
    from model_engine.models.transformers_decoder import obstacle

    return obstacle(checkpoint)
