"""A node of several ranks. Its leader is the node to everyone else, and the followers do as it says.

Tensors pass through `model_engine.parallel`. Orders pass on a link from the leader to each follower, which proves the
cluster token. A rank that loses a link ends its process, so the ranks of a node die together.
"""
