"""The cache of programs, the loop that runs them, and the communicator for the threads of one process."""
