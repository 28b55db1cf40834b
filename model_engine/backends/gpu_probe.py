"""Runs one kernel on each GPU, and prints the results as JSON. `gpus.py` starts this file as a program.

`torch.cuda.is_available()` is no proof: it is also true for a GPU whose architecture this torch has no code for.
"""

import json
from typing import Any

import torch


def probe_gpu(device: str) -> dict[str, Any]:
    try:
        torch.ones(1, device=device).add(1).item()
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    except RuntimeError as error:
        return {"device": device, "error": str(error)}
    return {"device": device, "free_bytes": free_bytes, "total_bytes": total_bytes}


if __name__ == "__main__":
    if torch.version.cuda is None:
        raise SystemExit(f"torch {torch.__version__} was built without CUDA")
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except RuntimeError as error:  # such as a driver that is too old
        raise SystemExit(str(error).strip().partition("\n")[0].partition(". ")[0]) from error
    print(json.dumps([probe_gpu(f"cuda:{index}") for index in range(torch.cuda.device_count())]))
