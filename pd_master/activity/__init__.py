"""The last few minutes, in bounded memory, for those who have no Prometheus at hand."""
