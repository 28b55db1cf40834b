"""The backend for NVIDIA GPUs: Triton kernels that give a row the same bits in any batch, replayed from CUDA graphs."""
