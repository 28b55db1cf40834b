"""The default model's tokenizer on one small random layer: `python -m benchmarks.small_model FOLDER`."""

import sys

from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from baton_common.settings import DEFAULT_MODEL


def save_small_model(folder: str) -> None:
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = AutoConfig.from_pretrained(DEFAULT_MODEL, num_hidden_layers=1, max_position_embeddings=32768, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)  # type: ignore[no-untyped-call]
    PreTrainedTokenizerFast.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)


if __name__ == "__main__":
    save_small_model(sys.argv[1])
