"""The rules and estimates that the master's scheduler, the nodes' schedulers and the planner share."""
