"""The `graphmod` command."""
