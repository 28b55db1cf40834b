"""A node of two ranks beside a single process on the same cores: `make bench-parallel`."""

from benchmarks.throughput import speed

CLUSTERS = {
    "One process": ["--unified=1"],
    "One process, `--threads 1`": ["--unified=1", "--threads=1"],
    "`--tp 2`": ["--unified=1", "--tp=2"],
    "`--pp 2`": ["--unified=1", "--pp=2"],
}

if __name__ == "__main__":
    speed.compare(CLUSTERS)
