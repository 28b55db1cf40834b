"""How calls and chunks of KV travel: rpyc for control, and CUDA IPC, shared memory, TCP or NIXL for data."""
