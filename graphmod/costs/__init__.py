"""The time and memory of each step of a lowered graph: estimated on the meta device, or measured."""
