"""`baton serve`: starts a master and its nodes, on this machine or on Ray, and keeps them running."""
