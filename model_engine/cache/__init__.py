"""The paged KV cache and the recurrent state slots: their memory, and who holds which part of it."""
