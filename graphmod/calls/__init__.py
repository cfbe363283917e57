"""How generated code calls one node: on a shard or whole, guarded or not, with its replicas and random numbers."""
