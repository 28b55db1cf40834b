"""How far Baton's logits are from those of `transformers` in float32, on the file in `TEXT`: `make bench-divergence`.

Baton samples answers to prompts that are cut from the text, and keeps the logits of each step. `transformers` then
scores the same tokens, in one pass for each answer, since bfloat16 is slow on many CPUs. `MODEL` and `ARGS` are Baton's
model and flags. `REFERENCE` names the model for `transformers` if it is another, such as the original of a GGUF file.
"""

import os
import sys
from collections import abc
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
import typer

from baton.flags import with_settings
from baton_common.checkpoint import Checkpoint
from baton_common.protocol.messages import Attempt, GenerateCommand
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.settings import ModelSettings, NodeSettings
from benchmarks.cluster import given_flags, given_model
from model_engine.engine import Engine
from model_engine.loader import load_engine
from model_engine.sampling.sampler import SampleSpec
from model_engine.scheduling.sequence import Sequence

ANSWERS, PROMPT_TOKENS, ANSWER_TOKENS = 6, 384, 128


def sample_answers(engine: Engine, prompts: list[list[int]]) -> tuple[list[list[int]], torch.Tensor]:
    """Each prompt with its answer, and the logits from which those were sampled: [answers, tokens, vocabulary]."""
    backend: Any = engine.runner.stage.backend
    sample, rows_by_seed = backend.sample, [dict[int, torch.Tensor]() for _ in prompts]

    def record(logits: Any, specs: abc.Sequence[SampleSpec]) -> Any:
        for row, spec in zip(backend.to_numpy(logits), specs, strict=True):
            rows_by_seed[spec.sampling.seed][spec.position] = torch.tensor(row)  # replaces that after a wrong draft
        return sample(logits, specs)

    backend.sample, sequences = record, []
    for seed, prompt in enumerate(prompts):
        attempt, length = Attempt("divergence", seed, 0), len(prompt) + ANSWER_TOKENS
        sequences.append(Sequence.of(GenerateCommand(attempt, tuple(prompt), length, SamplingParams(seed=seed))))
        engine.scheduler.add(sequences[-1])
    while engine.step():
        pass
    logits = torch.stack([torch.stack([*rows.values()]) for rows in rows_by_seed])
    return [list(each.token_ids) for each in sequences], logits


@torch.inference_mode()
def logits_in_transformers(checkpoint: Checkpoint, dtype: torch.dtype, sequences: list[list[int]]) -> torch.Tensor:
    """Loads the model anew, since a cast would also round the RoPE frequencies, which `transformers` keeps whole."""
    library: Any = transformers
    model = library.AutoModelForCausalLM.from_pretrained(checkpoint.weight_files[0].parent, dtype=dtype)
    options = {"logits_to_keep": ANSWER_TOKENS, "use_cache": False}
    return torch.cat([model(torch.tensor([token_ids[:-1]]), **options).logits for token_ids in sequences])


def mean_divergence(exact: torch.Tensor, logits: torch.Tensor) -> float:
    """KL(exact || logits) in nats. It is a small difference of large terms, and so is taken in float64."""
    total = 0.0
    for exact_rows, rows in zip(exact, logits, strict=True):
        p, q = exact_rows.double().log_softmax(-1), rows.double().log_softmax(-1)
        total += float((p.exp() * (p - q)).sum(-1).mean())
    return total / len(exact)


@with_settings
def main(model: ModelSettings, node: NodeSettings) -> None:
    if not os.environ.get("TEXT"):
        print("The KL divergence is left out, since TEXT names no file.")
        return
    checkpoint, name = Checkpoint(model), os.environ.get("REFERENCE")
    reference = Checkpoint(ModelSettings(name)) if name else checkpoint
    if reference.gguf_file:
        sys.exit("For a GGUF file, REFERENCE must name the model that it was made from, on the hub or as a folder.")
    token_ids = checkpoint.load_tokenizer().backend_tokenizer.encode(Path(os.environ["TEXT"]).read_text()).ids
    if len(token_ids) < ANSWERS * PROMPT_TOKENS:
        sys.exit(f"TEXT has {len(token_ids):,} tokens, and the prompts need {ANSWERS * PROMPT_TOKENS:,}.")

    engine = load_engine(checkpoint, replace(node, kv_tokens=2 * ANSWERS * (PROMPT_TOKENS + ANSWER_TOKENS)))
    prompts = [token_ids[number * PROMPT_TOKENS :][:PROMPT_TOKENS] for number in range(ANSWERS)]
    sequences, ours = sample_answers(engine, prompts)
    exact, rounded = (logits_in_transformers(reference, dtype, sequences) for dtype in (torch.float32, torch.bfloat16))
    print(f"| {ANSWERS * ANSWER_TOKENS} tokens | Mean KL divergence from `transformers` in float32 |\n|---|---|")
    print(f"| Baton ({engine.numerics}) | {mean_divergence(exact, ours):.2g} |")
    print(f"| `transformers` in bfloat16 | {mean_divergence(exact, rounded):.2g} |")


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command()(main)
    app([given_model(), *given_flags()])
