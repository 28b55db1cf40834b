"""How many tokens one master passes on, from a node that computes nothing: `python -m benchmarks.relay`."""
