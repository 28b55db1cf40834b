"""Kernels for the dot-product and matrix instructions of recent x86 CPUs. They are compiled only where used."""
