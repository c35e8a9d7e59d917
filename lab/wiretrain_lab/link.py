"""The size, rate and delay of a machine's link."""

from dataclasses import dataclass

from .errors import LabError
from .network import DEFAULT_MTU, MAX_MTU

MIN_MTU = 576


@dataclass(frozen=True, kw_only=True)
class Link:
    """The rate and the delay hold for each direction, so a round trip gains twice the delay."""

    mtu: int = DEFAULT_MTU
    mbit: float | None = None
    delay_ms: float = 0

    def __post_init__(self) -> None:
        if not MIN_MTU <= self.mtu <= MAX_MTU:
            raise LabError(f"A link's mtu is from {MIN_MTU} to {MAX_MTU}, not {self.mtu}.")
        if (self.mbit is not None and self.mbit <= 0) or self.delay_ms < 0:
            raise LabError(f"A link needs a rate above zero and a delay of zero or more, unlike {self}.")
