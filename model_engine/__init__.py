"""The inference engine of one node: scheduler, KV cache, models, kernels and sampler."""
