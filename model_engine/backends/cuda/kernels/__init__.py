"""Triton kernels, called as `backends.reference.mixers` are. A row at a position below zero is padding.

A mask is never made of a scalar's comparison, which Triton's interpreter broadcasts wrongly.
"""

from model_engine.backends.cuda.kernels.attention import attend
from model_engine.backends.cuda.kernels.recurrence import convolve, delta_rule
from model_engine.backends.cuda.kernels.sampling import sample

__all__ = ["attend", "convolve", "delta_rule", "sample"]
