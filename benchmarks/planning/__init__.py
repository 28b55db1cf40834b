"""Traces and baselines for judging the router and the planner."""
