"""Start-up time and memory of the default cluster: `make bench-footprint`. It needs Linux."""

from tempfile import TemporaryDirectory
from time import perf_counter

import psutil

from baton import LLM
from baton_common.checkpoint import Checkpoint
from baton_common.settings import ModelSettings
from benchmarks.cluster import serving


def pss_gb(launcher_pid: int) -> float:
    launcher = psutil.Process(launcher_pid)
    return float(sum(process.memory_full_info().pss for process in (launcher, *launcher.children()))) / 1e9


def main() -> None:
    assert Checkpoint(ModelSettings()).weight_files  # the download is not part of a start
    print("| | ready after | PSS when ready | PSS after a 2,000-token prompt |\n|---|---|---|---|")
    with TemporaryDirectory() as cache:
        for start in ("first start", "second start"):
            began = perf_counter()
            with serving(f"--cache-dir={cache}") as (url, pid):
                ready_s, ready_gb = perf_counter() - began, pss_gb(pid)
                LLM(url=url).generate(range(1000, 3000), max_tokens=32, ignore_eos=True)
                print(f"| {start} | {ready_s:.1f} s | {ready_gb:.2f} GB | {pss_gb(pid):.2f} GB |")


if __name__ == "__main__":
    main()
