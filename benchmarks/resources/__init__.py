"""Start-up time and memory, and how a request's cost grows with its size."""
