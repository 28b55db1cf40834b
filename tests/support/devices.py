"""Where the cuda kernels run in the tests. All other tests stay on the CPU, whose bits they compare."""

import os

CUDA_DEVICE = os.environ.get("TEST_DEVICE", "cpu")


def pytest_load_initial_conftests():
    """Triton reads its variable as it is imported, which `transformers` may do."""
    os.environ |= {"BATON_DEVICE": "cpu", "TRITON_INTERPRET": str(int(CUDA_DEVICE == "cpu"))}
