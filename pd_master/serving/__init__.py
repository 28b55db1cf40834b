"""A request's life in the master: input processing, its tokens from the nodes, and those tokens as text."""
