"""The numbers that a tile program is written from."""

from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Schedule:
    """docs/gemm.md describes each."""

    instruction: str
    tile_m: int
    tile_n: int
    tile_k: int
    waves_m: int
    waves_n: int
    stages: int
    direct_to_lds: bool
    swizzle: bool
    group_m: int
    xcds: int
    order: str
    split_k: int
    nontemporal_a: bool = False
    nontemporal_b: bool = False
    nontemporal_stores: bool = False

    @property
    def has_nontemporal(self) -> bool:
        return self.nontemporal_a or self.nontemporal_b or self.nontemporal_stores

    def numbers(self) -> dict[str, int | bool | str]:
        return asdict(self)
