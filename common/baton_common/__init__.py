"""What the master and the nodes share: the protocol, settings, checkpoints, networking and logging."""
