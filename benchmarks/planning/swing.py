"""A trace that swings between long prompts and long outputs: `python -m benchmarks.planning.swing > swing.jsonl`."""

import json
import random

PHASE_S, PHASES, RATE = 600, 4, 2
SHAPES = (1100, 30), (100, 700)  # the mean prompt and output tokens of each phase


def main() -> None:
    rng, now = random.Random(0), 0.0
    while (now := now + rng.expovariate(RATE)) < PHASES * PHASE_S:
        prompt, output = (round(mean * rng.uniform(0.5, 1.5)) for mean in SHAPES[int(now // PHASE_S) % 2])
        print(json.dumps({"timestamp": round(1000 * now), "input_length": prompt, "output_length": output}))


if __name__ == "__main__":
    main()
