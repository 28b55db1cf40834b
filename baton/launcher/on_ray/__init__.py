"""Nodes on a Ray cluster: a placement group for each node, and in it an actor for each rank."""
