"""What a graph is made of, and its lowering to a flat list of steps and to `torch.fx` code."""
