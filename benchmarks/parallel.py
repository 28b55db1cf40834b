"""A node of two ranks beside one of a single process, on the same cores: `python -m benchmarks.parallel`."""

from benchmarks import speed

CLUSTERS = {
    "One process": ["--unified=1"],
    "One process, `--threads 1`": ["--unified=1", "--threads=1"],
    "`--tp 2`": ["--unified=1", "--tp=2"],
    "`--pp 2`": ["--unified=1", "--pp=2"],
}

if __name__ == "__main__":
    speed.compare(CLUSTERS)
