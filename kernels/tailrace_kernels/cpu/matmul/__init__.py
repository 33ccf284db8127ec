"""Packed weights and their matmuls, one for each kind of weight and arithmetic."""
