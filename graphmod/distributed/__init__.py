"""Running a plan with one process for each device, on `torch.distributed`."""
