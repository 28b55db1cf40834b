"""A load that swings between long prompts and long outputs."""

import random

from baton.bench.workload import BenchRequest, poisson

PHASES = 4
SHAPES = (1100, 30), (100, 700)  # the mean prompt and output tokens of each phase


def swinging(count: int) -> list[BenchRequest]:
    rng = random.Random(0)
    shapes = (SHAPES[number * PHASES // count % len(SHAPES)] for number in range(count))
    lengths = ([round(mean * rng.uniform(0.5, 1.5)) for mean in shape] for shape in shapes)
    return poisson([BenchRequest(0, prompt, output) for prompt, output in lengths], rate=1, seed=0)
