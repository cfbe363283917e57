"""Planning a whole model over devices, training it under that plan, and checking it."""
