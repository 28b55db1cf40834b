"""Counts the causal architectures of `transformers` that Baton runs, each from a tiny config with random weights.

An architecture counts if its logits through the engine, in chunks and beside another sequence, follow those that its
class computes alone. ONLY names some model types, with spaces between.
"""

import logging
import os
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError, first_line
from baton_common.protocol.messages import Attempt, GenerateCommand, SampledToken
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.settings import KernelBackendName, ModelSettings, NodeSettings
from model_engine.loader import load_engine
from model_engine.models import model_family
from model_engine.scheduling.sequence import Sequence

TOLERANCE = 0.05  # of a logprob
_MAX_WEIGHTS = 30_000_000
_LAYERS = 4
_SIZES = {
    "vocab_size": 300,
    "hidden_size d_model n_embd word_embed_proj_dim embedding_size": 64,
    "intermediate_size ffn_dim decoder_ffn_dim ffn_hidden_size n_inner dense_intermediate_size": 48,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size": 32,
    "num_hidden_layers n_layer n_layers decoder_layers num_layers": _LAYERS,
    "num_attention_heads n_head n_heads decoder_attention_heads num_key_value_heads": 4,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 8,
    "num_experts_per_tok moe_k moe_topk n_group topk_group": 2,
    "head_dim rotary_dim qk_rope_head_dim qk_nope_head_dim v_head_dim kv_lora_rank q_lora_rank": 16,
    "sliding_window": 20,
    "pad_token_id bos_token_id eos_token_id first_k_dense_replace": 1,
}
_OFTEN_UNSET = "head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"
_DERIVED = "qk_head_dim", "per_layer_config"
_NUMBERS = {name: size for names, size in _SIZES.items() for name in names.split()}


def shrunk(options: dict[str, Any]) -> dict[str, Any]:
    """A config's options with small sizes. A list with an entry for each layer keeps those of the first few."""

    def value_of(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return shrunk(value)
        if isinstance(value, list) and len(value) == options.get("num_hidden_layers"):
            return (value * _LAYERS)[:_LAYERS]
        if name in _OFTEN_UNSET and value is None:
            return _NUMBERS[name]
        return _NUMBERS.get(name, value) if type(value) is int else True if name == "is_decoder" else value

    return {name: value_of(name, value) for name, value in options.items() if name not in _DERIVED}


def save_tiny(model_type: str, folder: Path) -> Any:
    """Returns the model, whose weights are large enough that a mistake shows."""
    default = transformers.AutoConfig.for_model(model_type)
    config = type(default).from_dict(shrunk(default.to_dict()))
    create: Any = transformers.AutoModelForCausalLM.from_config
    with torch.device("meta"):
        if create(config).num_parameters() > _MAX_WEIGHTS:
            raise ValueError("its config stays large")
    torch.manual_seed(0)
    model = create(config, attn_implementation="eager", dtype=torch.float32).eval()
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, parameter.shape[-1] ** -0.5)
    model(input_ids=torch.arange(8)[None], use_cache=False)
    model.save_pretrained(folder)
    return model


def logprob_error(model: Any, checkpoint: Checkpoint) -> float:
    """The second largest of 16, since rounding may change one token's experts."""
    settings = NodeSettings(
        kernels=KernelBackendName.REFERENCE, device="cpu", kv_tokens=512, page_size=8, chunk_tokens=24
    )
    engine, sampling = load_engine(checkpoint, settings), SamplingParams(top_logprobs=0)
    sequences = []
    for length in (7, 60):
        prompt = tuple(np.random.default_rng(length).integers(2, 300, length).tolist())
        sequences.append(Sequence.of(GenerateCommand(Attempt("", length, 0), prompt, length + 8, sampling)))
        engine.scheduler.add(sequences[-1])
    results = [result for output in iter(engine.step, None) for result in output.results]
    logits = {
        each.attempt: model(input_ids=torch.tensor([each.token_ids]), use_cache=False).logits[0] for each in sequences
    }
    errors = sorted(
        abs(float(logits[each.attempt][each.position - 1].log_softmax(0)[each.token_id]) - each.logprobs.logprob)
        if isinstance(each, SampledToken) and each.logprobs
        else np.inf
        for each in results
    )
    return errors[-2]


def outcome(model_type: str, folder: Path) -> tuple[str, str]:
    try:
        model = save_tiny(model_type, folder)
    except Exception as error:
        return "have no tiny config here", first_line(error)
    (folder / "tokenizer.json").write_text("{}")  # an engine only takes its digest
    checkpoint = Checkpoint(ModelSettings(str(folder), max_model_len=80, cache_dir=folder))
    try:
        family = model_family(checkpoint)
    except SetupError as error:
        return "are refused by their config", str(error).rpartition(": ")[2]
    try:
        difference = logprob_error(model, checkpoint)
    except SetupError as error:
        return "are refused at the start", str(error).replace(str(folder), "it")
    if difference > TOLERANCE:
        return "give WRONG logprobs", f"{difference:.3f}"
    return "run on a file of Baton's" if family else "run through transformers", ""


def main() -> None:
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    outcomes, model_types = defaultdict[str, list[str]](list), os.environ.get("ONLY", "").split()
    for model_type in model_types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            kind, reason = outcome(model_type, Path(folder))
        outcomes[kind].append(model_type)
        print(f"{model_type}: {kind} {reason:.170}", flush=True)
    print(f"\nOf {sum(map(len, outcomes.values()))} architectures in transformers {transformers.__version__}:")
    for kind, names in sorted(outcomes.items()):
        print(f"- {len(names)} {kind}: {', '.join(names)}")


if __name__ == "__main__":
    main()
