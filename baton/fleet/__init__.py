"""How `baton serve` keeps its master and the wanted nodes running, on this machine or on Ray."""
