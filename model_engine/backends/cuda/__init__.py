"""The backend for NVIDIA GPUs: matmuls in torch, and Triton kernels for attention, recurrent layers and sampling."""
