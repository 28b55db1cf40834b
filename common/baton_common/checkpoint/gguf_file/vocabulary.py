"""A GGUF file's tokenizer, chat template and generation defaults.

The file lists tokens and little else, and llama.cpp defines what they mean. So the tokenizer that is built here
gives llama.cpp's ids, and a file for which that is not known gets none.
"""

import json
from typing import Any

import numpy as np
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from baton_common.checkpoint.gguf_file.pre_tokenizers import PRE_TOKENIZERS

_PREFIX = "tokenizer.ggml."
_SPACE = "\u2581"  # as SentencePiece writes it
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_TURN_ENDS = "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>", "<turn|>", "<|end|>", "<|return|>", "<|call|>"
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def describe_vocabulary(metadata: dict[str, Any]) -> dict[str, Any]:
    fields = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    tokens, template = fields["tokens"], metadata.get("tokenizer.chat_template")
    endings = [tokens.index(name) for name in _turn_ends(template or "") if name in tokens]
    named = {name: tokens[token_id] for name, role in _NAMED_TOKENS.items() for token_id in _ids(fields, role)}
    files: dict[str, Any] = {
        "generation_config": {"eos_token_id": _ids(fields, "eos", "eot", "eom") + endings, **_sampling(metadata)}
    }
    if (tokenizer := _tokenizer(fields, metadata.get("general.name", ""))) is not None:
        files["tokenizer"] = json.loads(tokenizer.to_str())
        files["tokenizer_config"] = {"chat_template": template, **named}
    return files


def _ids(fields: dict[str, Any], *roles: str) -> list[int]:
    return [fields[key] for role in roles if (key := f"{role}_token_id") in fields]


def _sampling(metadata: dict[str, Any]) -> dict[str, float]:
    """With the digits that the author wrote: 0.6, where the file's float32 is 0.60000002."""
    given = {name: metadata[full] for key, name in _SAMPLING.items() if (full := f"general.sampling.{key}") in metadata}
    return {name: float(str(np.float32(value))) if isinstance(value, float) else value for name, value in given.items()}


def _turn_ends(template: str) -> list[str]:
    """Many files do not mark them, since llama.cpp knows them by name. Beside <|return|>, <|end|> ends only a part."""
    return [name for name in _TURN_ENDS if name in template and not (name == "<|end|>" and "<|return|>" in template)]


def _tokenizer(fields: dict[str, Any], model_name: str) -> Tokenizer | None:
    vocabulary = {token: token_id for token_id, token in enumerate(fields["tokens"])}
    if fields["model"] == "llama":
        tokenizer, adds_bos = _sentencepiece(fields, vocabulary), True
    elif fields["model"] == "gemma4":
        tokenizer, adds_bos = _gemma_4(fields, vocabulary), True
    elif fields["model"] == "gpt2" and (split := PRE_TOKENIZERS.get(fields.get("pre") or "default")):
        model = models.BPE(vocabulary, _listed_merges(fields, vocabulary), ignore_merges=split.whole_words)
        tokenizer, adds_bos = _byte_level(model, split.patterns), split.adds_bos
    else:
        return None
    tokenizer.add_tokens(_added_tokens(fields, model_name))
    around = {
        "bos": _ids(fields, "bos") if fields.get("add_bos_token", adds_bos) else [],
        "eos": _ids(fields, "eos") if fields.get("add_eos_token") else [],
    }
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*("bos" for _ in around["bos"]), "$A", *("eos" for _ in around["eos"])],
        special_tokens=[
            {"id": name, "ids": ids, "tokens": [fields["tokens"][i] for i in ids]} for name, ids in around.items()
        ],
    )
    return tokenizer


def _byte_level(model: models.BPE, patterns: tuple[str, ...]) -> Tokenizer:
    tokenizer = Tokenizer(model)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(fields: dict[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    """Of all neighbours that together make a token, those with the best score are joined first.

    Among equal scores, which runs of spaces have, the leftmost pair wins. It is the one whose left part has grown
    already, so the longer left part comes first here.
    """
    scores = fields.get("scores") or [0] * len(fields["tokens"])
    pairs = [(token[:at], token[at:]) for token in vocabulary for at in range(1, len(token))]
    merges = [(left, right) for left, right in pairs if left in vocabulary and right in vocabulary]
    merges.sort(key=lambda pair: (-scores[vocabulary["".join(pair)]], -len(pair[0])))
    return _with_byte_fallback(vocabulary, merges, prefix=fields.get("add_space_prefix", True))


def _gemma_4(fields: dict[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    tokenizer = _with_byte_fallback(vocabulary, _listed_merges(fields, vocabulary), prefix=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    return tokenizer


def _with_byte_fallback(vocabulary: dict[str, int], merges: list[tuple[str, str]], *, prefix: bool) -> Tokenizer:
    """With `prefix`, a space goes before the text and after each added token, even where there is one already."""
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    before, after = ([normalizers.Prepend(_SPACE)], [decoders.Strip(" ", 1)]) if prefix else ([], [])
    tokenizer.normalizer = normalizers.Sequence([*before, normalizers.Replace(" ", _SPACE)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *after]
    )
    return tokenizer


def _listed_merges(fields: dict[str, Any], vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """Each is two tokens with a space between. The first may itself be a space."""
    pairs = [(merge[: (at := merge.find(" ", 1))], merge[at + 1 :]) for merge in fields["merges"]]
    return [pair for pair in pairs if all(token in vocabulary for token in (*pair, "".join(pair)))]


def _added_tokens(fields: dict[str, Any], model_name: str) -> list[AddedToken]:
    """Those that are found in a text before anything else is done to it. Phi-3's swallow the space after them."""
    is_phi_3 = any(name in model_name.lower() for name in ("phi-3", "phi3"))
    added = []
    for token, kind in zip(fields["tokens"], fields.get("token_type") or (), strict=False):
        special = kind in (TokenType.CONTROL, TokenType.UNKNOWN) or token in _TURN_ENDS
        if special or kind == TokenType.USER_DEFINED:
            rstrip = is_phi_3 and token not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(AddedToken(token, special=special, normalized=False, rstrip=rstrip))
    return added
