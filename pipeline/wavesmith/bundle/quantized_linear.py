"""What a variant of a 4-bit linear layer takes."""

import msgspec

from wavesmith.bundle import gemm
from wavesmith.bundle.manifest import FactGuard, Guard
from wavesmith.errors import BundleError

MAX_K = 2**22  # so that a workgroup's weights can be counted in 32 bits
ANY_K = 1
K_MULTIPLES = (128, 64, 32, ANY_K)


def k_multiple_of(k: int) -> int:
    return next(each for each in K_MULTIPLES if k % each == 0) if k else ANY_K


class Facts(msgspec.Struct, frozen=True):
    """A variant for any K also takes any strides and alignment. The others need rows of x that vectors can load."""

    k_multiple: int
    max_rows: int = 0  # 0 takes any number, and is the only kind that takes a K of 0

    @staticmethod
    def of(guard: Guard | None) -> "Facts":
        try:
            return msgspec.convert(guard.facts if isinstance(guard, FactGuard) else None, Facts)
        except msgspec.ValidationError as error:
            raise BundleError(f"a quantized_linear variant's guard is damaged: {error}") from None

    @property
    def guard(self) -> FactGuard:
        return FactGuard(msgspec.structs.asdict(self))

    @property
    def is_general(self) -> bool:
        return self.k_multiple == ANY_K

    def strides(self, role: gemm.Role) -> gemm.Strides:
        return gemm.Facts(gemm.ANY_LAYOUT if self.is_general else "nt").strides(role)

    def takes(self, m: int, k: int, is_regular: bool) -> bool:
        if self.max_rows and (m > self.max_rows or not k):
            return False
        return self.is_general or (is_regular and k_multiple_of(k) >= self.k_multiple)
