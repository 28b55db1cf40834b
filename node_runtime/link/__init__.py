"""A node's links to its masters: commands come in, and reports go out."""
