"""On the cpu kernels, a token's logits have the same bits however its work was arranged."""

import os
import platform
import subprocess
import sys
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest

from baton_common.settings import CpuIsa, KvCacheDtype, Quantization
from model_engine.backends.cpu.isa import host_isas
from tests.support.engines import Probe
from tests.support.gguf_files import K_QUANTS, Type, load_random_model, save_gguf
from tests.support.models import random_prompt

PROMPT, NEW_TOKENS = random_prompt(211), 40


@pytest.fixture(scope="module", params=host_isas())
def start(request, tiny_model, cache_dir):
    return partial(Probe, tiny_model, cache_dir, cpu_isa=request.param)


@pytest.fixture(scope="module")
def alone(start):
    return start().generate([PROMPT], NEW_TOKENS)[0][1]


@pytest.mark.parametrize(
    "settings",
    [
        *({"page_size": size} for size in (1, 7, 16, 48, 256)),
        *({"chunk_tokens": size} for size in (1, 5, 13, 1000)),
        *({"threads": count} for count in (2, 3, 7)),
    ],
    ids=str,
)
def test_pages_chunks_and_threads_change_no_bit(settings, alone, start):
    (_, logits), *_ = start(**settings).generate([PROMPT], NEW_TOKENS)
    assert logits.tobytes() == alone.tobytes()


@pytest.mark.parametrize("dtype", KvCacheDtype)
def test_a_context_that_threads_share_gets_the_bits_of_one_that_they_do_not(dtype, start):
    prompts = [random_prompt(length) for length in (1530, 509, *range(1, 9))]
    split, together = (
        start(kv_cache_dtype=dtype, **settings).generate(prompts, 6)
        for settings in ({"max_num_seqs": 1, "chunk_tokens": 7, "threads": 3}, {"chunk_tokens": 3000, "page_size": 48})
    )
    assert [logits.tobytes() for _, logits in together] == [logits.tobytes() for _, logits in split]


def test_neighbours_and_preemption_change_no_bit(start):
    prompts = [random_prompt(1 + 9 * index) for index in range(17)]
    one_by_one = start(max_num_seqs=1).generate(prompts, NEW_TOKENS)
    for kv_tokens, preempts in ((4096, False), (320, True)):
        probe = start(kv_tokens=kv_tokens, page_size=8, threads=2)
        together = probe.generate(prompts, NEW_TOKENS)
        assert (probe.engine.scheduler.preemptions > 0) == preempts
        assert [logits.tobytes() for _, logits in together] == [logits.tobytes() for _, logits in one_by_one]


def test_what_earlier_sequences_left_in_the_pool_changes_no_bit(alone, start):
    probe = start(page_size=7)
    for spec, store in probe.engine.pool.stores.items():
        store.write(np.arange(4096), np.full((4096, *spec.shape), np.nan, np.float16))
    assert probe.generate([PROMPT], NEW_TOKENS)[0][1].tobytes() == alone.tobytes()


@pytest.mark.slow
def test_kernels_for_avx2_agree_with_those_for_avx512(tiny_model, cache_dir, tmp_path):
    """With AVX-VNNI too, if the host has it. The narrow kernels read their weights as on Intel, whatever the host."""
    from model_engine.backends.cpu.target import FEATURES, INSTRUCTION_SET

    if INSTRUCTION_SET != "avx512":
        pytest.skip(f"this {platform.machine()} host runs only its {INSTRUCTION_SET} kernels")
    wide = load_random_model(tmp_path / "wide", hidden_size=256, intermediate_size=256, head_dim=64)
    kinds = cycle(K_QUANTS)
    k_quants = save_gguf(wide, tmp_path / "model.gguf", lambda name: Type.Q4_K if "mlp" in name else next(kinds))
    models = [*((str(tiny_model), each.value) for each in Quantization), (str(k_quants), "none")]
    # Each narrow ISA, and the wide one whose bits it must give.
    twins, features = {"baseline": CpuIsa.BASELINE}, "+avx2,+fma,+f16c"
    if CpuIsa.AVX512_VNNI in host_isas():
        twins["avx2"] = CpuIsa.AVX512_VNNI
        if "avxvnni" in FEATURES:
            twins["avx-vnni"], features = CpuIsa.AVX512_VNNI, f"{features},+avxvnni"
    script = f"""
from pathlib import Path
from baton_common.settings import CpuIsa, Quantization
from tests.support.engines import Probe
for isa in {list(twins)}:
    for number, (model, quantization) in enumerate({models}):
        probe = Probe(model, Path({str(cache_dir)!r}), quantization=Quantization(quantization), cpu_isa=CpuIsa(isa))
        assert "avx2" in probe.engine.numerics
        probe.generate([{PROMPT}], {NEW_TOKENS})[0][1].tofile(Path({str(tmp_path)!r}, isa + str(number)))
"""
    narrow = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-c", script], env=os.environ | narrow, cwd=Path(__file__).parents[3], check=True)
    for isa, twin in twins.items():
        for number, (model, quantization) in enumerate(models):
            probe = Probe(model, cache_dir, quantization=Quantization(quantization), cpu_isa=twin)
            (_, logits), *_ = probe.generate([PROMPT], NEW_TOKENS)
            assert (tmp_path / f"{isa}{number}").read_bytes() == logits.tobytes(), (isa, quantization)
