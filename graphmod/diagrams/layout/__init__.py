"""A layered layout for nested boxes. Graphviz only measures the labels, and paints the result.

Given clusters, Graphviz bends edges, routes them through headings and sets labels on borders. Nor can it line up two
views, or continue a long one in another column.

ranks -> grid -> ordering -> columns -> spacing -> routing -> arranging

Until the last step everything flows down: `x` is across the flow and `y` along it, both in points. A size or a point is
a complex number.
"""

from graphmod.diagrams.layout.arranging import Layout
from graphmod.diagrams.layout.sizes import Ruler

__all__ = ["Layout", "Ruler"]
