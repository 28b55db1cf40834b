"""A node of several ranks. To everyone else the leader rank is the node, and the followers carry out its commands.

Tensors pass through `model_engine.parallel`. Commands pass on a link from the leader to each follower, which proves the
cluster token. A rank that loses a link ends its process, so the ranks of a node die together.
"""
