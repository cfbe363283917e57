"""What a call does to shapes and to the rows of a batch, found by running it on tensors that hold no data."""
