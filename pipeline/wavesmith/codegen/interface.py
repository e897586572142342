"""A dispatch's arrays and numbers, as the macros of mlir/interface.mlir take them."""

from dataclasses import dataclass

from wavesmith.bundle.manifest import FunctionCall, Memory
from wavesmith.codegen.expression.conversions import storage_type
from wavesmith.dtypes import DType

GLOBAL_MEMORY = "#hal.descriptor_type<storage_buffer>"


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
    def tensor(self) -> str:
        return f"tensor<?x{self.dtype.carrier}>"

    @property
    def memory(self) -> str:
        return f"memref<?x{self.storage}, {GLOBAL_MEMORY}>"


def words_of(call: FunctionCall) -> list[tuple[str, str]]:
    """The name and type of each argument that is not an array."""
    return [(f"%{name}", each.dtype) for name, each in call.arguments.items() if not isinstance(each, Memory)]
