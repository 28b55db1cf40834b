"""A model of Qwen3.5-0.8B's shape with random weights, beside `transformers`: `make bench-hybrid`.

Both run on the GPU if there is one.
"""

import random
from collections.abc import Callable
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, TypeAlias

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

import baton
from baton_common.system.host import usable_cores

Generate: TypeAlias = Callable[[list[int], int], object]

ROUNDS, LONG_PROMPT, SHORT_PROMPT, OUTPUT_TOKENS = 7, 512, 32, 33
SHAPE = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "vocab_size": 248_320}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16, "eos_token_id": 0}

library: Any = transformers


def save_model(folder: str) -> None:
    config = library.Qwen3_5TextConfig(**SHAPE, tie_word_embeddings=True)
    library.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({f"<{number}>": number for number in range(config.vocab_size)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    library.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def in_transformers(folder: str, dtype: torch.dtype) -> Generate:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = library.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)

    def generate(prompt: list[int], tokens: int) -> object:
        options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False, "pad_token_id": 0}
        return model.generate(torch.tensor([prompt], device=device), **options).tolist()

    return generate


def seconds(generate: Generate, prompt_tokens: int, tokens: int) -> float:
    prompt, began_at = random.choices(range(1, SHAPE["vocab_size"]), k=prompt_tokens), perf_counter()
    generate(prompt, tokens)
    return perf_counter() - began_at


def rates(generate: Generate) -> tuple[float, float]:
    """Tokens a second of prefill and of decode."""
    decode_s = seconds(generate, SHORT_PROMPT, OUTPUT_TOKENS) - seconds(generate, SHORT_PROMPT, 1)
    return LONG_PROMPT / seconds(generate, LONG_PROMPT, 1), (OUTPUT_TOKENS - 1) / decode_s


def main() -> None:
    torch.set_num_threads(usable_cores())
    with TemporaryDirectory() as folder:
        save_model(folder)
        with baton.LLM(folder, unified=1, cache_dir=f"{folder}/cache") as llm:
            engines: dict[str, Generate] = {
                "Baton": lambda prompt, tokens: llm.generate(prompt, max_tokens=tokens, temperature=0, ignore_eos=True),
                "`transformers` in bfloat16": in_transformers(folder, torch.bfloat16),
                "`transformers` in float32": in_transformers(folder, torch.float32),
            }
            _, *rounds = ([rates(generate) for generate in engines.values()] for _ in range(1 + ROUNDS))
    print("| Tokens a second | Prefill | One stream |\n|---|---|---|")
    for name, results in zip(engines, zip(*rounds, strict=True), strict=True):
        prefill, decode = map(median, zip(*results, strict=True))
        print(f"| {name} | {prefill:,.0f} | {decode:,.1f} |")


if __name__ == "__main__":
    main()
