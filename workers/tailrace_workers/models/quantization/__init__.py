"""Turns quantised checkpoints, and 16-bit ones on request, into the kernels' narrow formats."""
