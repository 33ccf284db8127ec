"""Paged attention and the layout of its blocks, in float32 and in bfloat16 arithmetic."""
