"""Triton kernels, with the signatures of `backends.reference.mixers`. A row at a position below zero is padding.

No mask is made by comparing a scalar, which Triton's interpreter broadcasts wrongly.
"""

from model_engine.backends.cuda.kernels.attention import attend
from model_engine.backends.cuda.kernels.experts import multiply_grouped
from model_engine.backends.cuda.kernels.recurrence import convolve, delta_rule
from model_engine.backends.cuda.kernels.sampling import sample

__all__ = ["attend", "convolve", "delta_rule", "multiply_grouped", "sample"]
