"""What the master and the nodes share: messages, settings, errors and logging."""
