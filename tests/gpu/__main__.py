"""Checks and measures the cuda backend on this host's GPU, and writes one report: `python -m tests.gpu [PYTEST FLAGS]`.

It needs no network. Each part runs whatever became of the others, and within a time of its own.
"""

import os
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import psutil

from tests.support.devices import CUDA_DEVICE

REPORT = Path("gpu-report.md")
SUITES = "tests/gpu", "tests/model_engine/backends/cuda", "--ignore=tests/model_engine/backends/cuda/test_compiling.py"
IS_GPU = CUDA_DEVICE != "cpu"
TESTS_S, BENCHMARK_S, GRACE_S = 900 if IS_GPU else None, 300, 20


def run(arguments, limit_s):
    """Returns whether the module succeeded, and its output. At the limit it is interrupted, and so still reports."""
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen([sys.executable, "-um", *arguments], stdout=log, stderr=log)
        try:
            process.wait(limit_s)
        except psutil.TimeoutExpired:
            family = [process, *process.children(recursive=True)]
            process.send_signal(signal.SIGINT)
            for survivor in psutil.wait_procs(family, GRACE_S)[1]:
                with suppress(psutil.NoSuchProcess):
                    survivor.kill()
        log.seek(0)
        return process.returncode == 0, log.read()


def checks(folder):
    results, workers = folder / "results.xml", max(2, min(12, len(os.sched_getaffinity(0)) * 3 // 4))
    flags = "-q", f"--numprocesses={workers}", "--dist=loadgroup", "--tb=short", f"--junitxml={results}"
    passed, output = run(["pytest", *SUITES, *flags, *sys.argv[1:]], TESTS_S)
    outcomes = defaultdict(Counter)
    for case in ElementTree.parse(results).iter("testcase") if results.exists() else ():
        marks = {child.tag for child in case}
        outcome = "failed" if marks & {"failure", "error"} else "skipped" if "skipped" in marks else "passed"
        outcomes[case.get("name", "").partition("[")[0].removeprefix("test_").replace("_", " ")][outcome] += 1
    rows = [f"| {name} | {each['passed']} | {each['failed']} | {each['skipped']} |" for name, each in outcomes.items()]
    table = "\n".join(["| Check | Passed | Failed | Skipped |", "|---|--:|--:|--:|", *sorted(rows)])
    return passed, table if passed else f"{table}\n\n```\n{output}\n```"


def speed(folder):
    passed, output = run(["benchmarks.throughput.gpu"], BENCHMARK_S)
    return passed, output if passed else f"```\n{output}\n```"


def main():
    report = [f"# Baton on {CUDA_DEVICE}, with torch {version('torch')} and Triton {version('triton')}"]
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("GPU_MODEL", f"{folder}/model")
        os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        verdicts = []
        for part in (checks, speed) if IS_GPU else (checks,):
            began_at, (passed, text) = time.monotonic(), part(Path(folder))
            verdicts.append(passed)
            title = (
                f"## {part.__name__.title()}: {'passed' if passed else 'FAILED'} in {time.monotonic() - began_at:.0f} s"
            )
            print(title, text, sep="\n\n", flush=True)
            REPORT.write_text("\n\n".join(report := [*report, title, text]))
    print(f"This is in {REPORT} too.")
    sys.exit(not all(verdicts))


main()
