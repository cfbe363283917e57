"""What `graphmod.lightning` and `graphmod.transformers` share. To a trainer, all ranks together are one device."""
