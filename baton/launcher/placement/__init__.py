"""Which nodes a cluster has, and the devices and memory of each."""
