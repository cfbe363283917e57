"""Hints that lead Graphviz to a tidy layout of boxes.

Left alone, it sets the readers of a box's results beside the box, with labels on its border, and shuffles its branches.
"""

from graphmod.diagrams.picture import Picture


class Layout:
    """Both views have the inputs on top, so that they mirror each other.

    `ends` has each arrow's upper and lower card, and `spans` the least number of rows between them. `contents` lists
    what is in each box, and under None what is in none, in the order of the forward pass: `("card" or "box", index)`.
    """

    def __init__(self, picture: Picture) -> None:
        cards, backward = picture.cards, picture.view == "backward"
        self.ends = [(a.target, a.source) if backward else (a.source, a.target) for a in picture.arrows]
        nesting: dict[int | None, tuple[int, ...]] = {None: ()}
        for index, box in enumerate(picture.boxes):
            nesting[index] = (*nesting[box.box], index)
        self._around = [nesting[card.box] for card in cards]

        turns: list[float] = list(range(len(cards)))
        for upper, lower in self.ends:
            if cards[upper].role == "sum":  # Sums are listed last, and belong just before their first reader.
                turns[upper] = min(turns[upper], lower - 0.5)
        self._order = sorted(range(len(cards)), key=turns.__getitem__)

        self.contents: dict[int | None, list[tuple[str, int]]] = {None: []}
        for card in self._order:
            for inner in self._around[card]:
                if inner not in self.contents:
                    self.contents[inner] = []
                    self.contents[picture.boxes[inner].box].append(("box", inner))
            self.contents[cards[card].box].append(("card", card))

        self._rows, self._bottoms = [0] * len(cards), [0] * len(picture.boxes)
        self._place()
        self._tops = list(self._bottoms)
        for card, row in enumerate(self._rows):
            for outer in self._around[card]:
                self._tops[outer] = min(self._tops[outer], row)
        self.spans = [self._span(upper, lower) for upper, lower in self.ends]

    def _place(self) -> None:
        above: dict[int, list[int]] = {}
        below: dict[int, list[int]] = {}
        for upper, lower in self.ends:
            above.setdefault(lower, []).append(upper)
            below.setdefault(upper, []).append(lower)
        rows, bottoms = self._rows, self._bottoms
        for card in self._order:
            rows[card] = max((self._floor(upper, card) + 1 for upper in above.get(card, ())), default=0)
            for box in self._around[card]:
                bottoms[box] = max(bottoms[box], rows[card])
        # A short branch sinks to the bottom of its box, so that the labels of the edges that leave are outside it.
        for card in reversed(self._order):
            if self._around[card] and card in below:
                rows[card] = min(bottoms[self._around[card][-1]], *[rows[lower] - 1 for lower in below[card]])

    def _floor(self, upper: int, lower: int) -> int:
        """The last row of the boxes that an arrow leaves, or else that of its upper card."""
        left = [self._bottoms[box] for box in self._around[upper] if box not in self._around[lower]]
        return max([self._rows[upper], *left])

    def _span(self, upper: int, lower: int) -> int:
        entered = [box for box in self._around[lower] if box not in self._around[upper]]
        depth = self._rows[lower] - self._tops[entered[0]] if entered else 0
        return 1 + self._floor(upper, lower) - self._rows[upper] + depth
