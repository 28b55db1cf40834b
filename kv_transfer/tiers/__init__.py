"""Copies of the prefix cache's pages and snapshots outside the pool: in host memory, and on disk."""
