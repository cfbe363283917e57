"""Diagrams and summaries of graphs, plans and runs. Nothing else in graphmod depends on them.

subject -> Diagram -> Picture -> DOT -> file
   subjects   forward      dot    rendering
              backward
"""

from graphmod.diagrams.drawing import draw
from graphmod.diagrams.summaries import summary

__all__ = ["draw", "summary"]
