"""Runs engines and saves their logits: `python -m tests.arm.generate CACHE_FOLDER JOBS`.

`JOBS` is a JSON list of (model, settings, file to write). The emulated Python has neither torch nor pytest, and so
cannot import `tests.support`.
"""

import json
import sys
from pathlib import Path
from typing import get_type_hints

import numpy as np

from baton_common.checkpoint import Checkpoint
from baton_common.protocol.messages import Attempt, GenerateCommand
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.settings import ModelSettings, NodeSettings, SpeculativeMethod
from model_engine.loader import load_engine
from model_engine.scheduling.sequence import Sequence

# The sequences end one after another, so that the steps have every number of rows from seven down to one.
PROMPT_LENGTHS = 131, 37, 1, 2, 5, 8, 3


def generate(model, settings, cache_folder):
    """Returns the logits of every new token, and the sampled tokens."""
    kinds = get_type_hints(NodeSettings)
    settings = {name: kinds[name](value) for name, value in settings.items()}
    node = NodeSettings(
        device="cpu", threads=2, kv_tokens=1024, max_num_seqs=8, speculative=SpeculativeMethod.NONE, **settings
    )
    engine = load_engine(Checkpoint(ModelSettings(model, cache_dir=cache_folder)), node)
    backend, logits = engine.runner.stage.backend, [[] for _ in PROMPT_LENGTHS]
    sample, sequences = backend.sample, []

    def record(rows, specs):
        for row, spec in zip(backend.to_numpy(rows), specs, strict=True):
            logits[spec.sampling.seed].append(row.copy())
        return sample(rows, specs)

    backend.sample = record
    for seed, length in enumerate(PROMPT_LENGTHS):
        prompt = tuple(np.random.default_rng(seed).integers(256, size=length).tolist())
        command = GenerateCommand(Attempt("arm", seed, 0), prompt, length + 4 + 2 * seed, SamplingParams(seed=seed))
        sequences.append(Sequence.of(command))
        engine.scheduler.add(sequences[-1])
    while engine.step(lambda: 0.0):
        pass
    return np.concatenate(logits), np.concatenate([sequence.token_ids for sequence in sequences])


if __name__ == "__main__":
    for model, settings, file in json.loads(sys.argv[2]):
        logits, token_ids = generate(model, settings, Path(sys.argv[1]))
        np.savez(file, logits=logits, token_ids=token_ids)
