"""Placements: the rules that prove one right, their propagation, and the transfers and collectives between them."""
