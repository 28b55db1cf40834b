"""NCCL takes one rank for each GPU, so one GPU can show only that its calls are well formed and can be recorded."""

import pytest
import torch

from model_engine.parallel.shard_layout import ShardLayout
from model_engine.parallel.torch_communicator import _NcclCommunicator
from tests.support.devices import CUDA_DEVICE

pytestmark = pytest.mark.skipif(CUDA_DEVICE == "cpu", reason="it needs a GPU")


def test_a_graph_replays_a_sum_through_nccl():
    comm = _NcclCommunicator(ShardLayout(), torch.distributed.HashStore(), "127.0.0.1", CUDA_DEVICE)
    x, graph = torch.zeros(3, 5, device=CUDA_DEVICE), torch.cuda.CUDAGraph()
    comm.sum(x)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        total = comm.sum(2 * x)
    x.normal_()
    graph.replay()
    assert torch.equal(total, 2 * x)
