"""The back end for NVIDIA GPUs: products in torch, and Triton kernels for whatever touches the pool or draws."""
