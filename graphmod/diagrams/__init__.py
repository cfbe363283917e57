"""Diagrams and summaries of graphs, plans and runs.

subject -> Diagram -> folded Diagram -> Picture -> Sheet -> positions -> SVG, PNG, PDF
   subjects    repeats          forward    dot      layout      rendering
               closing          backward   page -> HTML
               regions
"""

from graphmod.diagrams.debugging import debug
from graphmod.diagrams.drawing import draw
from graphmod.diagrams.notebooks import show_inline
from graphmod.diagrams.summaries import summary

__all__ = ["debug", "draw", "summary"]

show_inline()
