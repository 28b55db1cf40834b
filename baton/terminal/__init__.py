"""What the commands that use a cluster read and print."""
