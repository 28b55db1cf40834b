"""Tensors from `pytorch_model.bin`. That is a pickle, so PyTorch is told to build nothing from it but tensors."""

import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton_common.errors import SetupError, first_line
from model_engine.weights.array_source import DTYPES, ArraySource
from model_engine.weights.weight import Shape

_FORMATS = {f"torch.{dtype}": form for form, dtype in DTYPES.items()}


class TorchSource(ArraySource):
    def __init__(self, files: list[Path], weight_map: Mapping[str, Path]) -> None:
        self._loaded = {path: _load(path) for path in files}
        super().__init__(files, weight_map)

    def _list(self, path: Path) -> dict[str, tuple[Shape, str]]:
        return {
            name: (tuple(tensor.shape), _FORMATS.get(str(tensor.dtype), str(tensor.dtype)))
            for name, tensor in self._loaded[path].items()
        }

    def _bytes(self, path: Path, name: str) -> NDArray[np.uint8]:
        import torch

        data: NDArray[np.uint8] = self._loaded[path][name].detach().contiguous().view(-1).view(torch.uint8).numpy()
        return data


def _load(path: Path) -> dict[str, Any]:
    try:
        import torch
    except ModuleNotFoundError as error:
        raise SetupError(f"{path.name} needs torch; install it with `pip install 'baton-serve[torch]'`.") from error
    try:
        with warnings.catch_warnings(action="ignore"):  # of unusual pickles, which then load or fail all the same
            # Files from before PyTorch 1.6 are no archives, and cannot be mapped.
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # the unpickler raises many unrelated types
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            problem = f"holds a pickled {found[1]}, which could run code"
            raise SetupError(f"{path} {problem}; Baton reads only tensors, so save them as safetensors.") from error
        # PyTorch's own message advises loading the file unchecked.
        reason = "it is not a file of tensors" if "weights_only" in str(error) else first_line(error)
        raise SetupError(f"Cannot read {path} ({reason}); fetch it again, or run git lfs pull.") from error
    entries = content.items() if isinstance(content, dict) else ()
    if not (tensors := {str(name): each for name, each in entries if isinstance(each, torch.Tensor)}):
        raise SetupError(f"{path} is not a model's state dict: it has no tensors by name.")
    return tensors
