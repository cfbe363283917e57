"""Declaring a model: nodes, the `Graph` that they become, and edits of it."""
