"""What every node process has: the step loop, the links to the masters, and the links between its ranks."""
