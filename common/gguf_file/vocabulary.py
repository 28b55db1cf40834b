"""A GGUF file's tokenizer, chat template and stop tokens."""

import json
from typing import Any

from tokenizers import Tokenizer, processors
from transformers.integrations.gguf.gguf_tokenizer_mapping import (
    GGUF_TOKENIZER_MAPPING,
    GGUF_TOKENIZER_TYPES,
    convert_gguf_tokenizer,
)

_PREFIX = "tokenizer.ggml"
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_LLAMA_3 = ("llama-bpe", "llama3", "llama-v3")  # a word of their vocabulary is a token even if no merges lead to it
_TURN_ENDS = "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>", "<turn|>", "<|end|>", "<|return|>", "<|call|>"


def describe_vocabulary(metadata: dict[str, Any]) -> dict[str, Any]:
    def ids(*roles: str) -> list[int]:
        return [metadata[key] for role in roles if (key := f"{_PREFIX}.{role}_token_id") in metadata]

    tokens, is_llama_3 = metadata[f"{_PREFIX}.tokens"], metadata.get(f"{_PREFIX}.pre") in _LLAMA_3
    adds_bos = metadata.get(f"{_PREFIX}.add_bos_token", is_llama_3 or metadata[f"{_PREFIX}.model"] == "llama")
    before = ids("bos") if adds_bos else []
    after = ids("eos") if metadata.get(f"{_PREFIX}.add_eos_token") else []

    template = metadata.get("tokenizer.chat_template")
    endings = [tokens.index(name) for name in _turn_ends(template or "") if name in tokens]
    stops = {"generation_config": {"eos_token_id": ids("eos", "eot", "eom") + endings}}
    if metadata[f"{_PREFIX}.model"] not in GGUF_TOKENIZER_TYPES:
        return stops  # and --tokenizer is asked for

    tokenizer = _tokenizer(metadata)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*("bos" for _ in before), "$A", *("eos" for _ in after)],
        special_tokens=[
            {"id": name, "ids": added, "tokens": [tokens[i] for i in added]}
            for name, added in (("bos", before), ("eos", after))
        ],
    )
    description = json.loads(tokenizer.to_str())
    description["model"] |= {"ignore_merges": True} if is_llama_3 else {}
    named = {name: tokens[token_id] for name, role in _NAMED_TOKENS.items() for token_id in ids(role)}
    return stops | {
        "tokenizer": description,
        "tokenizer_config": {"tokenizer_class": "TokenizersBackend", "chat_template": template, **named},
    }


def _turn_ends(template: str) -> list[str]:
    """Many files do not mark them, since llama.cpp knows them by name. Beside <|return|>, <|end|> ends only a part."""
    return [name for name in _TURN_ENDS if name in template and not (name == "<|end|>" and "<|return|>" in template)]


def _tokenizer(metadata: dict[str, Any]) -> Tokenizer:
    """Without the special tokens that `transformers` adds of its own accord, for which the model has no rows."""
    names = {f"tokenizer.{key}": name for key, name in GGUF_TOKENIZER_MAPPING["tokenizer"].items()}
    fields = {name: metadata[key] for key, name in names.items() if key in metadata}
    description = json.loads(convert_gguf_tokenizer(metadata["general.architecture"], fields)[0].to_str())
    description["added_tokens"] = [each for each in description["added_tokens"] if each["id"] < len(fields["tokens"])]
    return Tokenizer.from_str(json.dumps(description))
