"""How the simulator schedules a launch."""

from dataclasses import dataclass
from typing import Literal, get_args

from wavesmith.errors import SpecError, suggest

Order = Literal["in_order", "reversed", "shuffled"]
IGNORABLE = ("missing-wait", "lds-race")


@dataclass(frozen=True)
class Options:
    seed: int = 0
    order: Order = "in_order"  # in which workgroups start
    # How many workgroups run at once. A number also makes their waves drift apart at random;
    # None keeps as many as is fast in step.
    resident: int | None = None
    # Run only these, numbered with x fastest and from the end if negative. Those that a grid lacks are left out.
    workgroups: tuple[int, ...] | None = None
    hang_limit: int = 1_000_000  # instructions that one wave may run
    ignore: tuple[str, ...] = ()  # kinds of error, of those that a launch can go on after

    def __post_init__(self) -> None:
        if self.order not in get_args(Order):
            raise SpecError(f"unknown workgroup order {self.order!r}; {suggest(self.order, get_args(Order))}")
        object.__setattr__(self, "ignore", (self.ignore,) if isinstance(self.ignore, str) else tuple(self.ignore))
        for kind in set(self.ignore) - set(IGNORABLE):
            raise SpecError(f"errors of kind {kind!r} cannot be ignored; {suggest(str(kind), IGNORABLE)}")
        if self.seed < 0:
            raise SpecError(f"the seed must not be negative, but is {self.seed}")
        if self.resident is not None and self.resident < 1:
            raise SpecError(f"at least one workgroup must be resident, not {self.resident}")
        if self.hang_limit < 1:
            raise SpecError(f"the hang limit must be positive, not {self.hang_limit}")
        if self.workgroups is not None:
            object.__setattr__(self, "workgroups", tuple(self.workgroups))
            if not self.workgroups:
                raise SpecError("workgroups is empty; None runs them all")
