"""How calls and chunks of KV travel: rpyc for control, and shared memory, TCP or NIXL for data."""
