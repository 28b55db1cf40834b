"""`baton plan`: the real master and nodes on a virtual clock, with a speed profile in place of a model."""
