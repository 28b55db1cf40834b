"""A digest of the code that a node computes with. It is part of the numerics class."""

import sys
from importlib import metadata, resources
from pathlib import Path

from baton_common.system import disk_cache

# Whole packages, since a list of the files that matter would miss the next one to be written. To count too much costs
# little: the master only prefers a node of the same numerics, and takes another if there is none.
_PACKAGES = "baton_common", "model_engine", "kv_transfer", "node_runtime", "prefill_node", "decode_node"
# They read configs, convert weights, compile kernels, and compute tables and masks. A backend names its own torch.
_LIBRARIES = "gguf", "llguidance", "llvmlite", "ml-dtypes", "numba", "numpy", "tokenizers", "transformers"


def build_digest() -> str:
    sources = [source for package in _PACKAGES for source in Path(str(resources.files(package))).rglob("*.py")]
    python = sys.version_info[:2]  # its own arithmetic changes too, as `sum` did in 3.12
    return disk_cache.checksum(sources, f"{python} {list(map(metadata.version, _LIBRARIES))}")
