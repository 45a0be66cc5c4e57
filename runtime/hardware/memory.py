"""Memory systems: what a bus can carry, and what programs get of it."""

import re
from dataclasses import dataclass

from layoutc.errors import LayoutcError

# The share of the peak that streaming reads reach. LPDDR4 systems reach 60-70%, and LPDDR5 is assumed to do as
# well; DDR4 and DDR5 are as measured on Graviton2 and Graviton4 (devices.toml).
SUSTAINED_SHARE = {"lpddr4": 0.64, "lpddr4x": 0.66, "lpddr5": 0.66, "lpddr5x": 0.66, "ddr4": 0.83, "ddr5": 0.87}


@dataclass(frozen=True)
class Memory:
    kind: str
    transfers: int  # MT/s
    bus_bits: int

    @property
    def peak(self) -> float:
        """GB/s."""
        return self.transfers * self.bus_bits / 8000

    @property
    def sustained(self) -> float:
        """GB/s, to the one decimal that such a rule of thumb deserves."""
        return max(round(self.peak * SUSTAINED_SHARE[self.kind], 1), 0.1)

    def __str__(self) -> str:
        return f"{self.bus_bits}-bit {self.kind.upper()}-{self.transfers}"


def memory_named(name: str, bus_bits: int) -> Memory:
    """Reads a name such as `lpddr4x-4266`."""
    match = re.fullmatch(r"([a-z0-9]+)[-_ ]([1-9][0-9]{2,4})", name.strip().lower())
    if not match or match[1] not in SUSTAINED_SHARE:
        raise LayoutcError(
            f"unknown memory {name!r}: write its kind ({', '.join(SUSTAINED_SHARE)}) and MT/s, as in lpddr4x-4266, "
            "or give the bandwidth in GB/s"
        )
    return Memory(match[1], int(match[2]), bus_bits)
