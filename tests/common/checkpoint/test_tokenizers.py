"""A folder's text is split as its `tokenizer.json` says, and a GGUF file's as llama.cpp does."""

import json
import re
import subprocess
from pathlib import Path
from shutil import copytree

import gguf
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from baton_common.checkpoint import Checkpoint
from baton_common.checkpoint.gguf_file.vocabulary import PRE_TOKENIZERS
from baton_common.errors import SetupError
from baton_common.settings import ModelSettings
from tests.support.gguf_files import load_random_model, save_gguf
from tests.support.programs import program

TEXT = (
    " Steps:\n\n1. I'LL say we're 1234567 km (or 3.14e+10) from camelCase's HTTPServer,\r\n\r\n"
    "\t\tdef f(x):  \n        return `x`/2 # a/b...!?\n/ \n \n  $5+<a>=|^ _under\n"
    "Grüße, ÉCOLE e\u0301te\u0301 ½ ٣٤ Привет! 中文。かな 한국어 नमस्ते 😀‍🌫️<|end|> after<|end|>x <tag>y   "
)
WINDOWS = [part[at : at + 7] for part in re.split("<.end.>|<tag>", TEXT) for at in range(len(part))]
NORMAL, CONTROL = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
ADDED = {"<s>": CONTROL, "</s>": CONTROL, "<|end|>": CONTROL, "<tag>": gguf.TokenType.USER_DEFINED}
NAMES = sorted(
    PRE_TOKENIZERS.keys() - {"glm5", "minicpm5", "pixtral"}
)  # the build that the tests install predates their rules
ONE_NAME_OF_EACH_SPLIT = {PRE_TOKENIZERS[name]: name for name in NAMES}.values()


def trained(texts, byte_level=False):
    """Its merges cross every boundary of the text, so that a cut in another place gives other tokens."""
    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet() if byte_level else []
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), model["merges"]


@pytest.fixture(scope="module")
def gguf_with(tmp_path_factory):
    model = load_random_model(tmp_path_factory.mktemp("weights"), num_hidden_layers=1)

    def save(kind, tokens, **fields):
        def amend(writer):
            for key in [key for key in writer.kv_data[0] if key.startswith("tokenizer.")]:
                del writer.kv_data[0][key]
            writer.add_tokenizer_model(kind)
            writer.add_token_list([*ADDED, *tokens])
            kinds = [gguf.TokenType.BYTE if token.startswith("<0x") else NORMAL for token in tokens]
            writer.add_token_types([*ADDED.values(), *kinds])
            writer.add_bos_token_id(0)
            writer.add_eos_token_id(1)
            for name, value in fields.items():
                getattr(writer, f"add_{name}")(value)

        return save_gguf(model, tmp_path_factory.mktemp("gguf") / "model.gguf", amend=amend)

    return save


def assert_splits_as_llama_cpp(file, cache_dir):
    command = [Path(program("llama-server")).resolve().with_name("llama-tokenize"), "--ids", "--no-escape", "--stdin"]
    theirs = subprocess.run([*command, "-m", file], input=TEXT.encode(), capture_output=True, check=True).stdout
    ours = Checkpoint(ModelSettings(str(file), cache_dir=cache_dir)).load_tokenizer().backend_tokenizer
    assert ours.encode(TEXT).tokens == list(map(ours.id_to_token, json.loads(theirs)))


@pytest.mark.parametrize(
    "name",
    [name if name in ONE_NAME_OF_EACH_SPLIT else pytest.param(name, marks=pytest.mark.slow) for name in NAMES],
)
def test_a_byte_level_gguf_splits_as_llama_cpp(name, gguf_with, cache_dir):
    tokens, merges = trained(WINDOWS, byte_level=True)
    file = gguf_with("gpt2", tokens, token_merges=list(map(" ".join, merges)), tokenizer_pre=name)
    assert_splits_as_llama_cpp(file, cache_dir)


@pytest.mark.parametrize("prefix", [True, False])
def test_a_sentencepiece_gguf_splits_as_llama_cpp(prefix, gguf_with, cache_dir):
    pieces, _ = trained(window.replace(" ", "\u2581") for window in WINDOWS if "😀" not in window)
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + pieces
    scores = [-1e9 if set(token) == {"\u2581"} else -float(rank) for rank, token in enumerate([*ADDED, *tokens])]
    assert_splits_as_llama_cpp(gguf_with("llama", tokens, token_scores=scores, add_space_prefix=prefix), cache_dir)


def test_a_gguf_whose_split_is_not_known_is_not_guessed_at(gguf_with, cache_dir):
    file = gguf_with("gpt2", ["a", "b", "ab"], token_merges=["a b"], tokenizer_pre="next-years")
    with pytest.raises(SetupError, match="name its tokenizer with --tokenizer"):
        Checkpoint(ModelSettings(str(file), cache_dir=cache_dir)).load_tokenizer()


@pytest.mark.parametrize("named_class", ["GPT2Tokenizer", "LlamaTokenizerFast", "Qwen2Tokenizer", None])
def test_a_saved_tokenizer_is_used_as_it_is_whatever_class_is_named(named_class, tiny_model, tmp_path):
    tokens, merges = trained(WINDOWS, byte_level=True)
    saved = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, list(map(tuple, merges))))
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    saved.pre_tokenizer = pre_tokenizers.Sequence(steps)
    folder = copytree(tiny_model, tmp_path / "model")
    saved.save(str(folder / "tokenizer.json"))
    added = {len(tokens): {"content": "<|end|>", "special": True, "normalized": False}}
    config = {"tokenizer_class": named_class, "added_tokens_decoder": added, "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))

    loaded = Checkpoint(ModelSettings(str(folder))).load_tokenizer()
    saved.add_special_tokens(["<|end|>"])
    assert loaded.backend_tokenizer.encode(TEXT).ids == saved.encode(TEXT).ids
    assert loaded.eos_token_id == len(tokens)
