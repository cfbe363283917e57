"""Python runs this in each process that a test starts, since `conftest.py` puts this folder on their path."""

import gc

gc.set_threshold(20_000, 20, 20)  # By default, collecting takes a fifth of the time of importing PyTorch.
