"""Running a scheduled plan, in which each step has its own workers and the batch may be cut into micro-batches.

A call is a sequence of flows. Within a flow each worker runs its segments in the schedule's order, and values go
straight from the worker that made them to those that read them. Only the venue knows if workers are threads or ranks.
"""
