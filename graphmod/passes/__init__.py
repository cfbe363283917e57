"""From a lowered graph to a program in which communication is explicit.

layout, scheduled     cut the steps into regions, and give every value its placement
stages, whole_stages  cut a region into stages, and emit the code of each
wiring                insert the messages between stages, and schedule them
listing               print the result
"""
