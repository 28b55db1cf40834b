"""Forms each step's batch (continuous batching with chunked prefill). It does no I/O and touches no tensor."""
