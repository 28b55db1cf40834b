"""Embedding and reranking models. They compute each text whole, in one step, and so keep no KV cache."""
