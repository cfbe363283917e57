"""Work, counted rather than timed, so that a search stops at the same point on every run."""

from dataclasses import dataclass


@dataclass
class Budget:
    """Steps that are left. Each method charges about one step for a microsecond of a server core."""

    left: float

    def spend(self, steps: float) -> None:
        self.left -= steps

    @property
    def spent(self) -> bool:
        return self.left <= 0
