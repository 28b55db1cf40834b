"""How a byte-level vocabulary cuts a text into words before it merges, by a GGUF file's `tokenizer.ggml.pre`.

The file holds only that name. The patterns are those on which each vocabulary was trained, as llama.cpp applies them:
one after another, each to the pieces that the one before has left.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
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
