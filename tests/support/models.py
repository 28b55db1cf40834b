"""Small checkpoints, saved by `transformers`. Their tokenizer has one token for each byte, whose id is the byte."""

import random
from itertools import pairwise

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

BOS, EOS, VOCAB_SIZE = 256, 257, 258
CONTEXT = 32768
KV_BYTES_PER_TOKEN = 3 * 2 * 2 * 24 * 2  # of the random model: layers, K and V, KV heads, head size, float16
CHAT_TEMPLATE = "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"

# What the scripted model says after a prompt that ends in "!". After "?" it ends at once, and after "~" its
# logits are NaN. No byte occurs twice, since the next one depends on the last alone.
SCRIPT = "😀中 quick-fox"


def random_prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(256), k=length)


def save_random_model(folder, seed=0, dtype=torch.bfloat16, **options):
    """No size is a multiple of a vector's, and the weights are large enough that a wrong key or layer shows."""
    sizes = {"hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 3, "head_dim": 24}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    torch.manual_seed(seed)
    model = LlamaForCausalLM(_config(**{**sizes, **heads, "initializer_range": 0.15, **options}))
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    return save(model.to(dtype), folder)


def save_scripted_model(folder):
    said = [ord("!"), *SCRIPT.encode(), EOS]
    assert len(set(said)) == len(said)
    return save(_bigram_model(VOCAB_SIZE, dict(pairwise(said)) | {ord("?"): EOS}), folder)


def save_reciting_model(folder, recitals, special_pieces):
    """After a prompt that ends in one of the characters, it says that character's pieces, one token for each."""
    pieces = [piece for recital in recitals.values() for piece in recital]
    assert len(set(pieces)) == len(pieces)
    assert min(len(piece.encode()) for piece in pieces) > 1
    ids = {piece: token_id for token_id, piece in enumerate(pieces, VOCAB_SIZE)}
    following = {}
    for cue, recital in recitals.items():
        following |= pairwise([ord(cue), *map(ids.get, recital), EOS])
    tokenizer = byte_tokenizer(ids)
    tokenizer.add_special_tokens(special_pieces)
    return save(_bigram_model(VOCAB_SIZE + len(pieces), following), folder, tokenizer)


def _bigram_model(vocab_size, following):
    sizes = {"hidden_size": vocab_size + 6, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
    model = LlamaForCausalLM(_config(vocab_size=vocab_size, num_attention_heads=1, **sizes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_("norm" in name)
        for token in range(vocab_size):
            model.model.embed_tokens.weight[token, token] = torch.nan if token == ord("~") else 1
            model.lm_head.weight[following.get(token, ord(".")), token] = 10
    return model


def byte_tokenizer(more_tokens=None):
    symbols = bytes_to_unicode()
    vocabulary = {symbol: byte for byte, symbol in symbols.items()} | {"<s>": BOS, "</s>": EOS}
    vocabulary |= {"".join(map(symbols.get, text.encode())): token_id for text, token_id in (more_tokens or {}).items()}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


def _config(**options):
    ids = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS}
    return LlamaConfig(**{**ids, "max_position_embeddings": CONTEXT, **options})


def save(model, folder, backend=None, template=CHAT_TEMPLATE, **options):
    model.save_pretrained(folder, **options)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend or byte_tokenizer(), bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder
