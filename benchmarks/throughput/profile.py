"""Each kernel's time, against the cores' peaks: `python -m benchmarks.throughput.profile [MODEL] [FLAGS]`."""

import random
from collections import defaultdict
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple, cast

import numpy as np
import typer

from baton.flags import with_settings
from baton.transformers_import import import_transformers_without_torch
from baton_common.checkpoint import Checkpoint
from baton_common.protocol.messages import Attempt, GenerateCommand
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.settings import KernelBackendName, ModelSettings, NodeSettings
from baton_common.system.host import usable_cores
from model_engine.cache.sliding_window import WindowPrefix
from model_engine.engine import Engine
from model_engine.loader import load_engine
from model_engine.scheduling.scheduled_chunk import ScheduledChunk
from model_engine.scheduling.sequence import Sequence

STEPS = 15
SHORT, LONG = 128, 4000  # tokens of context
_FILL = 60  # whose bytes also make a scale for int8 that is no slow subnormal


class KernelProfileBatch(NamedTuple):
    name: str
    sequences: int
    tokens: int  # of each
    position: int


def plan_for(engine: Engine, load: KernelProfileBatch) -> list[ScheduledChunk]:
    plan, length = [], load.position + load.tokens
    for number in range(load.sequences):
        prompt = tuple(random.choices(range(engine.vocab_size), k=length))
        sequence = Sequence.of(
            GenerateCommand(Attempt("profile", number, 0), prompt, length + 1, SamplingParams(temperature=0))
        )
        blocks = engine.scheduler.blocks
        table = blocks.allocate(
            length, (), WindowPrefix(blocks.window.start_after(load.position) if blocks.window else 0)
        )
        assert table is not None
        for spec, store in engine.pool.stores.items():  # a page that was never written would be read from the cache
            positions = range(table.window.start if spec.window and table.window else 0, length)
            cells = engine.pool.cells(spec, table, positions) if spec.kind == "pages" else np.array([table.slot])
            store.write(cells, np.full((len(cells), *spec.shape), _FILL, spec.dtype))
        plan.append(ScheduledChunk(sequence, table, load.position, length))
    return plan


def work_of(call: Any, load: KernelProfileBatch, rows: int) -> tuple[float, float]:
    """The arithmetic that a kernel call needs, and the bytes that must come from memory."""
    kernel, op = call.name, call.operands.values
    if kernel == "multiply_grouped":  # it still holds the latest step's experts, each with its number of rows
        counts = op.batches[3::3][: op.batches[0]]
        flops, size_bytes = work_of(call.calls[0], load, counts.sum())
        return flops, size_bytes * len(counts)
    if kernel == "multiply":
        return 2 * rows * op.depth * op.width * op.parts, op.panels.nbytes
    if kernel == "attend":
        features = 2 * op.kv_heads * op.head_dim
        flops = 2 * rows * (load.position + load.tokens / 2) * features * op.group
        return flops, 2 * load.sequences * (load.position + load.tokens) * features
    return 0, 0


def profile(engine: Engine, load: KernelProfileBatch) -> dict[str, list[float]]:
    """Seconds, arithmetic and bytes for each kernel, in the fastest of some steps."""
    plan, steps, stage = plan_for(engine, load), [], engine.runner.stage
    programs = cast(Any, {stage.body: load.sequences * load.tokens, stage.head: load.sequences})
    for _ in range(STEPS):
        began_at = perf_counter()
        engine.runner.run(plan)
        steps.append((perf_counter() - began_at, [program.take_times() for program in programs]))
    for chunk in plan:
        chunk.table.release()
    step_s, times = min(steps, key=lambda step: step[0])
    kernels = defaultdict[str, Any](lambda: np.zeros(3))
    for rows, instructions in zip(programs.values(), times, strict=True):
        for instruction, time_s in instructions:
            kernels[instruction.name] += time_s, *work_of(instruction, load, rows)
    total = sum(kernels.values(), np.zeros(3))
    return {**kernels, "Python and sampling": [step_s - total[0], 0, 0], "the step": [step_s, *total[1:]]}


@with_settings
def main(model: ModelSettings, node: NodeSettings) -> None:
    import_transformers_without_torch()
    engine = load_engine(Checkpoint(model), replace(node, kernels=KernelBackendName.CPU, kv_tokens=2 * LONG))
    from benchmarks.throughput.peaks import measure_peaks  # only now do the kernels come from Baton's cache

    peaks = measure_peaks(node.threads or usable_cores(), engine.fingerprint.precision)
    print(f"Peaks: {peaks.flops / 1e9:.0f} GFLOP/s in {peaks.unit}, and {peaks.bytes_per_second / 1e9:.1f} GB/s")
    for position in (SHORT, LONG):
        loads = [
            KernelProfileBatch("A chunk", 1, engine.scheduler.chunk_budget.max_chunk_tokens, position),
            KernelProfileBatch("One stream", 1, 1, position),
        ]
        for load in [*loads, KernelProfileBatch("16 streams", 16, 1, position)][: 3 if position == SHORT else 2]:
            if load.position + load.tokens >= engine.max_tokens:
                continue
            print(
                f"\n{f'{load.name} at {position:,}':24}{'ms':>8}{'GFLOP/s':>10}{'of peak':>9}{'GB/s':>8}{'of peak':>9}"
            )
            for name, (time_s, flops, size_bytes) in profile(engine, load).items():
                rate, flow = flops / time_s, size_bytes / time_s
                speeds = (
                    f"{rate / 1e9:10.0f}{rate / peaks.flops:9.0%}{flow / 1e9:8.1f}{flow / peaks.bytes_per_second:9.0%}"
                )
                print(f"  {name:22}{time_s * 1e3:8.2f}{speeds if flops else ''}")


if __name__ == "__main__":
    typer.run(main)
