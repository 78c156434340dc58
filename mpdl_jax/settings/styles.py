"""A run's target styles: their tags, and the names that choose and mix them."""

import math
from typing import NamedTuple

from data_pipeline.errors import UserError
from data_pipeline.spec import TAGS, DataSpec


class Mix(NamedTuple):
    """How much of each target style the tag S1 stands for."""

    shares: tuple[float, ...] = (1.0,)

    @classmethod
    def only(cls, number: int, spec: DataSpec) -> "Mix":
        return cls(tuple(float(other == number) for other in range(len(spec.target_names))))

    @property
    def main(self) -> int:
        return self.shares.index(max(self.shares))

    def tag(self, plain: tuple[float, ...]) -> tuple[float, ...]:
        """`plain` is a mapping's."""
        return (*plain[:-1], *(plain[-1] * share for share in self.shares))


def tag_count(spec: DataSpec) -> int:
    return TAGS + len(spec.more_styles)


def parse_style(name: str, spec: DataSpec) -> Mix | None:
    """None is the everyday style. `a+b` mixes two styles evenly, and `a=3+b=1` in those parts."""
    targets = spec.target_names
    names = {f"s{n}": n for n in range(len(targets) + 1)} | {one: n for n, one in enumerate(spec.all_names)}
    number = names.get(name, 1 if name == spec.own_name else None)  # A chat's style has no speaker's name.
    if number is not None:
        return Mix.only(number - 1, spec) if number else None
    parts = [0.0] * len(targets)
    for one, equals, amount in (part.partition("=") for part in name.split("+")):
        if not names.get(one):
            mixed = f" Or mix two, as {targets[0]}+{targets[-1]}." * (len(targets) > 1)
            raise UserError(f"This run has no style {name!r}. Choose one of: {', '.join(names)}.{mixed}")
        if equals and not (amount.replace(".", "", 1).isdecimal() and 0 < float(amount) < math.inf):
            raise UserError(f"In {name!r}, a style's part must be a number above 0, as in {one}=2.")
        parts[names[one] - 1] += float(amount or 1)
    return Mix(tuple(part / sum(parts) for part in parts))
