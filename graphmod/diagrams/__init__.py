"""Diagrams and summaries of graphs, plans and runs.

subject -> Diagram -> folded Diagram -> Picture -> Sheet -> positions -> SVG, PNG, PDF
   subjects    plumbing         forward    dot      layout      rendering
               repeats          backward   page -> HTML
               closing          compact
               fitting
               regions
"""

from graphmod.diagrams.debugging import debug
from graphmod.diagrams.drawing import draw
from graphmod.diagrams.notebooks import show_inline
from graphmod.diagrams.summaries import summary

__all__ = ["debug", "draw", "summary"]

show_inline()
