"""`baton bench`: sends a load to OpenAI-compatible servers, and reports latency, throughput and goodput."""
