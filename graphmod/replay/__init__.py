"""Capturing the parts of a stage as CUDA graphs, and replaying them."""
