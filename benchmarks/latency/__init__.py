"""TTFT, ITL and pauses: under load, beside long prompts and images, on a slow link, and in a failover."""
