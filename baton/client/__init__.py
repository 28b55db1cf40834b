"""The Python API. It imports only from `baton`, since a user's own `common.py` may shadow ours."""
