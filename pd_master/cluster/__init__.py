"""The nodes that the master knows, and how many each role needs."""
