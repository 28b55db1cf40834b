"""What an answer must look like: writing the grammar, and making sure that a node can follow it."""
