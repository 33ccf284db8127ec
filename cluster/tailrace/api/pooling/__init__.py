"""Embeddings in OpenAI's form, and scores and rankings in vLLM's."""
