"""A request's life in the master: admission, its tokens from the nodes, and those tokens as text."""
