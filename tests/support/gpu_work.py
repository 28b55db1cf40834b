"""Engines on the cuda backend, and a count of what they ask of the device."""

from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from baton_common.settings import KernelBackendName
from model_engine.backends.cuda import transfers
from model_engine.backends.cuda.kernels import jit
from tests.support.devices import CUDA_DEVICE
from tests.support.engines import Probe

ON_CUDA = {"kernels": KernelBackendName.CUDA, "device": CUDA_DEVICE}
BFLOAT16_TOLERANCE = 0.25  # of logits
_FREE = "empty", "new_empty", "lift_fresh", "set_", "is_pinned", "_local_scalar"


def cuda_probe(model, cache_dir, *adapters, **settings):
    probe = Probe(model, cache_dir, *adapters, **{**ON_CUDA, "max_num_seqs": 4, "chunk_tokens": 128, **settings})
    assert probe.engine.numerics.removeprefix("transformers/").startswith("cuda/")
    return probe


class DeviceWork(TorchDispatchMode):
    """Counts, in this thread, `launches` of Triton's and torch's kernels, copies among them, and the host's `waits`."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.counts, self._in_kernel = Counter(), False
        lock, download = jit._ONE_AT_A_TIME, transfers.Download.__init__
        work = self

        class Launch:
            def __enter__(self):
                lock.__enter__()
                work.counts["launches"] += 1
                work._in_kernel = True

            def __exit__(self, *error):
                work._in_kernel = False
                lock.__exit__(*error)

        def counted_download(self, on_device, decode):
            download(self, on_device, lambda values: work.counts.update(["waits"]) or decode(values))

        monkeypatch.setattr(jit, "_ONE_AT_A_TIME", Launch())
        monkeypatch.setattr(transfers.Download, "__init__", counted_download)
        for method in ("cpu", "item", "tolist", "__bool__"):
            monkeypatch.setattr(torch.Tensor, method, self._waiting(getattr(torch.Tensor, method)))

    def _waiting(self, method):
        def counted(*arguments):
            self.counts["waits"] += not self._in_kernel
            return method(*arguments)

        return counted

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.counts["launches"] += not (self._in_kernel or operation.is_view or operation.__name__.startswith(_FREE))
        return operation(*args, **kwargs or {})


@contextmanager
def no_hidden_waits():
    """On a GPU, torch raises at any operation that waits for the whole stream."""
    if CUDA_DEVICE != "cpu":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if CUDA_DEVICE != "cpu":
            torch.cuda.set_sync_debug_mode("default")
