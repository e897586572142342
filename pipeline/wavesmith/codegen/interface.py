"""A dispatch's arrays and numbers, as the macros of mlir/interface.mlir take them."""

from collections.abc import Sequence
from dataclasses import dataclass

from wavesmith.bundle.manifest import FunctionCall, Memory
from wavesmith.codegen.expression.conversions import storage_type
from wavesmith.dtypes import DType

GLOBAL_MEMORY = "#hal.descriptor_type<storage_buffer>"
Extent = int | str  # a number, or the name of an index value


@dataclass(frozen=True)
class Binding:
    """An array as flat memory that starts on a 64-byte boundary."""

    name: str
    dtype: DType

    @property
    def storage(self) -> str:
        """The type of an element inside the dispatch."""
        return storage_type(self.dtype)

    @property
    def flat(self) -> str:
        """As the launching function takes it."""
        return f"tensor<?x{self.dtype.carrier}>"

    @property
    def memory(self) -> str:
        return f"memref<?x{self.storage}, {GLOBAL_MEMORY}>"


def _spelled(extents: Sequence[Extent], separator: str) -> str:
    return separator.join(str(each) if isinstance(each, int) else "?" for each in extents)


@dataclass(frozen=True)
class Strided(Binding):
    """A view in a dispatch. `dimensions` names the loop that each of its axes follows."""

    dimensions: tuple[str, ...]
    sizes: tuple[Extent, ...]
    strides: tuple[Extent, ...]

    @property
    def tensor(self) -> str:
        return f"tensor<{_spelled(self.sizes, 'x')}x{self.storage}>"

    @property
    def view(self) -> str:
        return f"memref{self.tensor[6:-1]}, strided<[{_spelled(self.strides, ', ')}], offset: ?>, {GLOBAL_MEMORY}>"

    @property
    def open_sizes(self) -> str:
        return ", ".join(size for size in self.sizes if isinstance(size, str))


def words_of(call: FunctionCall) -> list[tuple[str, str]]:
    """The name and type of each argument that is not an array."""
    return [(f"%{name}", each.dtype) for name, each in call.arguments.items() if not isinstance(each, Memory)]
