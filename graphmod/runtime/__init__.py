"""Placing a lowered graph on devices, and running it in one process."""
