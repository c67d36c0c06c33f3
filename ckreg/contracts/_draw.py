"""Seeded choices from which a Problem builds the samples that `check` tries."""

import random
from collections.abc import Sequence
from typing import Literal, TypeVar

T = TypeVar("T")
Style = Literal["ragged", "aligned", "deep"]


class Draw:
    """When `aligned`, sizes are multiples of 16 or more and options should be the usual ones, so
    that the fastest instances accept. When `deep`, no size is small and K is long."""

    def __init__(self, seed: int, style: Style, large: bool = False) -> None:
        self._random = random.Random(seed)
        self.aligned = style != "ragged"
        self.deep = style == "deep"
        self.large = large or self.deep  # whether sizes may span several tiles

    def choice(self, options: Sequence[T]) -> T:
        return self._random.choice(options)

    def chance(self, probability: float) -> bool:
        return self._random.random() < probability

    def integer(self, least: int, most: int) -> int:
        return self._random.randint(least, most)

    def shuffled(self, items: Sequence[T]) -> list[T]:
        return self._random.sample(items, len(items))

    def extent(self) -> int:
        """The size of an axis. It is sometimes zero."""
        if self.deep:
            return self.choice([128, 256])
        if self.chance(0.03 if self.aligned else 0.07):
            return 0
        if self.aligned:
            return self.choice([128, 192, 256, 272, 320, 528] if self.large else [16, 48, 64, 128])
        if self.large:
            return self.choice([65, 127, 129, 255, 257, self.integer(40, 300)])
        return self.choice([1, 2, 3, 7, 8, 15, 17, 31, 33, self.integer(1, 70)])

    def rows(self) -> int:
        """The size of an axis that is often ragged even where the others are aligned."""
        if self.deep or self.chance(0.4):
            return self.extent()
        return self.choice([0, 1, self.integer(2, 16), self.integer(1, 300 if self.large else 70)])

    def depth(self) -> int:
        """The length of a sum."""
        if self.deep:
            return self.choice([960, 1024, 1536])
        if self.large and self.chance(0.3):
            return self.choice([576, 832, 1040] if self.aligned else [513, 770, 1031])
        return self.extent()

    def k_batch(self) -> int:
        return self.choice([2, 3, 4, 5, 8]) if self.deep or self.chance(0.25) else 1
