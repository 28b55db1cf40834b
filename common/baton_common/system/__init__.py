"""The host's cores, memory, GPUs and disk cache."""
