"""A GGUF file's tokenizer, chat template and generation defaults.

The file lists tokens and little else, and llama.cpp defines what they mean. So the tokenizer that is built here
gives llama.cpp's ids, and a file for which that is not known gets none.
"""

import json
from typing import Any, NamedTuple

import numpy as np
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

_PREFIX = "tokenizer.ggml."
_SPACE = "\u2581"  # as SentencePiece writes it
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_TURN_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma's
    *("<|return|>", "<|call|>"),  # gpt-oss's
)
_TEXT_ENDS = "<|endoftext|>", "<|end_of_text|>", "<eos>"  # a chat model's file names only the end of a turn
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class PreTokenizer(NamedTuple):
    """How a byte-level vocabulary splits a text into words. A file holds only a name for it, `tokenizer.ggml.pre`."""

    patterns: tuple[str, ...]  # those that it was trained with; as in llama.cpp, each splits what the last has left
    whole_words: bool = False  # a word of the vocabulary is one token, even if no merges lead to it
    adds_bos: bool = False  # unless the file says otherwise


_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS, _NUMBER = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_GPT_2 = rf"'(?:[stmd]|[rv]e|ll)| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"  # noqa: RUF001
_CJK = r"[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_ASCII_SYMBOL = r"[!-/:-@\[-`{-~]"


def _gpt_4(number: str, word: str = r"\p{L}+", symbols: str = rf"{_SYMBOLS}[\r\n]*", spaces: str = _SPACES) -> str:
    return f"{_CONTRACTION}|{_LEAD}{word}|{number}|{symbols}|{spaces}"


def _by_case(number: str, ending: str = "") -> str:
    """A capital after a small letter begins a word. llama.cpp tells the two apart only in ASCII."""
    upper, lower = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{number}|{_SYMBOLS}[\r\n/]*|{_SPACES}"


_BY_NAMES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT_2, _NUMBER, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion gigachat a.x-4.0 mellum exaone4 granite-docling": PreTokenizer((_GPT_2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((_DIGIT, _GPT_2)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT_2, "[0-9]{3}")),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer((_gpt_4(_DIGITS),), True, True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_gpt_4(_DIGITS),)),
    "glm4 glm5": PreTokenizer((_gpt_4(_DIGITS),), whole_words=True),
    "minicpm5": PreTokenizer((_DIGITS, _gpt_4(_NUMBER)), whole_words=True),
    "qwen2 deepseek-r1-qwen kormo megrez stablelm2 hunyuan solar-open grok-2": PreTokenizer((_gpt_4(_DIGIT),)),
    "qwen35": PreTokenizer((_gpt_4(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)),
    "seed-coder": PreTokenizer((_gpt_4(_DIGIT, symbols=_SYMBOLS),)),
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer((_gpt_4(_DIGIT, spaces=r"\s*[\r\n]|\s+(?!\S)|\s+"),)),
    "exaone-moe": PreTokenizer((_gpt_4(_DIGIT, r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+", rf"{_SYMBOLS}[\r\n/]?"),)),
    "tekken pixtral": PreTokenizer((_by_case(_DIGIT),), True, True),
    "gpt-4o llama4 kanana2 minimax-m2": PreTokenizer((_by_case(_DIGITS, f"(?:{_CONTRACTION})?"),)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
            r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+\z",
            _CJK,
            _NUMBER,
        )
    ),
    "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizer(
        (
            _DIGITS,
            r"[\u4e00-\u9fa5\u3040-\u30ff]+",
            rf"{_ASCII_SYMBOL}[A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
        )
    ),
}
PRE_TOKENIZERS = {name: split for names, split in _BY_NAMES.items() for name in names.split()}


def describe_vocabulary(metadata: dict[str, Any]) -> dict[str, Any]:
    fields = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    tokens, template = fields["tokens"], metadata.get("tokenizer.chat_template")
    endings = [tokens.index(name) for name in (*_turn_ends(template or ""), *_TEXT_ENDS) if name in tokens]
    named = {name: tokens[token_id] for name, role in _NAMED_TOKENS.items() for token_id in _ids(fields, role)}
    generation_config = {"eos_token_id": _ids(fields, "eos", "eot", "eom") + endings, **_sampling(metadata)}
    files: dict[str, Any] = {"generation_config": generation_config}
    if (tokenizer := _tokenizer(fields, metadata.get("general.name", ""))) is not None:
        files["tokenizer"] = json.loads(tokenizer.to_str())
        files["tokenizer_config"] = {"chat_template": template, **named}
    return files


def _ids(fields: dict[str, Any], *roles: str) -> list[int]:
    return [fields[key] for role in roles if (key := f"{role}_token_id") in fields]


def _sampling(metadata: dict[str, Any]) -> dict[str, float]:
    """The sampling defaults, with the digits that the author wrote: 0.6, where the file's float32 is 0.60000002."""
    given = {name: metadata[full] for key, name in _SAMPLING.items() if (full := f"general.sampling.{key}") in metadata}
    return {name: float(str(np.float32(value))) if isinstance(value, float) else value for name, value in given.items()}


def _turn_ends(template: str) -> list[str]:
    """Many files leave end-of-turn tokens unmarked, as llama.cpp knows their names. <|return|> overrules <|end|>."""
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
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *after]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _listed_merges(fields: dict[str, Any], vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """Each merge is two tokens with a space between. The first may itself be a space."""
    pairs = [(merge[: (at := merge.find(" ", 1))], merge[at + 1 :]) for merge in fields["merges"]]
    return [pair for pair in pairs if all(token in vocabulary for token in (*pair, "".join(pair)))]


def _added_tokens(fields: dict[str, Any], model_name: str) -> list[AddedToken]:
    """The tokens that are matched in a text before it is normalized or split. Phi-3's swallow the space after them."""
    is_phi_3 = any(name in model_name.lower() for name in ("phi-3", "phi3"))
    added = []
    for token, kind in zip(fields["tokens"], fields.get("token_type") or (), strict=False):
        special = kind in (TokenType.CONTROL, TokenType.UNKNOWN) or token in _TURN_ENDS
        if special or kind == TokenType.USER_DEFINED:
            rstrip = is_phi_3 and token not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(AddedToken(token, special=special, normalized=False, rstrip=rstrip))
    return added
