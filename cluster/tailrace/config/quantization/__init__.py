"""Reads how a checkpoint is quantised, and refuses each variant that the engine lacks."""
