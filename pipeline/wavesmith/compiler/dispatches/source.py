"""One dispatch as IREE formed it: its scalars, the shapes of its tensors, and the memory behind them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from wavesmith.codegen.lanes import Block, Value
from wavesmith.compiler import ir
from wavesmith.compiler.corrections import is_float_mode
from wavesmith.compiler.ir import element_of
from wavesmith.dtypes import DTYPES, DType

LOAD, STORE = "iree_tensor_ext.dispatch.tensor.load", "iree_tensor_ext.dispatch.tensor.store"
VIEW_LOAD, VIEW_STORE = "iree_codegen.load_from_buffer", "iree_codegen.store_to_buffer"
ATTENTION = "iree_linalg_ext.attention"
MARK = "iree_codegen.ukernel.generic"  # in our payloads, it lists what the kernel that stands in is passed
BY_MLIR_NAME = {dtype.mlir: dtype for dtype in reversed(DTYPES.values())}


class LeftToIree(Exception):
    """Why we have no kernel for a dispatch."""


@dataclass(frozen=True, eq=False)
class Dispatch:
    function: ir.Operation
    root: ir.Operation  # keeps the function alive
    as_scripts_see_it: str = ""  # its module, once IREE has prepared it for the target

    @property
    def name(self) -> str:
        return ir.symbol(self.function)

    def script_parameters(self, threads: int, kernel: str, llvm_attributes: str = "") -> dict[str, str]:
        """For transforms/program.mlir."""
        launch = {"THREADS": str(threads), "LLVM_ATTRIBUTES": llvm_attributes}
        return launch | {"DISPATCH": self.as_scripts_see_it, "KERNEL": kernel}

    @cached_property
    def ops(self) -> list[ir.Operation]:
        """Without the corrections' changes to a CPU's float mode."""
        return [op for op in ir.children(self.function) if not is_float_mode(op)]

    @cached_property
    def stores(self) -> list[ir.Operation]:
        return [op for op in self.ops if op.name in (STORE, VIEW_STORE)]


@dataclass(frozen=True)
class Window:
    """A slice of a binding. The offset and strides count elements."""

    memory: Value
    dtype: DType
    offset: Value
    sizes: tuple[Value, ...]
    strides: tuple[Value, ...]
    is_dense: bool
    is_whole: bool
    alignment: int  # of the memory, in bytes
    rank: int = 1  # of the memory


def is_tensor(value: Any) -> bool:
    return isinstance(value.type, ir.bindings().RankedTensorType)


def groups_of(reshape: ir.Operation) -> list[list[int]]:
    return [[axis.value for axis in group] for group in reshape.attributes["reassociation"]]


def copy_of(
    op: ir.Operation, operands: Sequence[str], operand_types: Sequence[str], types: Sequence[str], **changed: str
) -> str:
    """The op's text, for other operands and types."""
    attributes = {name: str(op.attributes[name]) for name in op.attributes} | changed
    listed = ", ".join(f'"{name}" = {value}' for name, value in attributes.items())
    return f'"{op.name}"({", ".join(operands)}) {{{listed}}} : ({", ".join(operand_types)}) -> ({", ".join(types)})'


class Prologue:
    """Writes, on demand, what is the same for every element."""

    def __init__(self) -> None:
        self.block = Block()
        self._scalars: dict[Any, Value] = {}
        self._windows: dict[Any, Window] = {}

    def scalar(self, value: Any) -> Value:
        if value not in self._scalars:
            self._scalars[value] = self._copy(value.owner, value)
        return self._scalars[value]

    def _copy(self, op: Any, value: Any) -> Value:
        if not hasattr(op, "operands"):
            raise LeftToIree("it is written by hand")
        if op.name == "tensor.dim":
            return self.shape(op.operands[0])[self.scalar(op.operands[1]).constant or 0]
        if op.regions or any(map(is_tensor, op.operands)):
            raise LeftToIree(f"it computes a size or an offset with {op.name}")
        if op.name == "arith.constant" and str(value.type) == "index":
            return self.block.number(op.attributes["value"].value)
        operands = [self.scalar(operand) for operand in op.operands]
        types = [str(result.type) for result in op.results]
        text = copy_of(op.operation, list(map(str, operands)), [operand.type for operand in operands], types)
        name = self.block.name_for(text, 0, results=len(types))
        copy = Value(f"{name}#{value.result_number}" if len(types) > 1 else name, str(value.type))
        is_integer = op.name == "arith.constant" and copy.type == "i64"
        return replace(copy, constant=op.attributes["value"].value) if is_integer else copy

    def mixed(self, static: Sequence[int], dynamic: Sequence[Any]) -> list[Value]:
        """MLIR lists fixed numbers, with a mark in the place of each that comes from an operand."""
        rest = iter(dynamic)
        return [self.scalar(next(rest)) if number == ir.DYNAMIC else self.block.number(number) for number in static]

    def shape(self, tensor: Any) -> list[Value]:
        op, static = tensor.owner, tensor.type.shape
        if ir.DYNAMIC not in static:
            return self.mixed(static, [])
        if op.name == "tensor.empty":
            sizes = self.mixed(static, op.operands)
        elif op.name in (LOAD, "tensor.extract_slice"):
            _, whole, _, kept = self.slice(op, tensor)
            sizes = [whole[axis] for axis in kept]
        elif op.name == VIEW_LOAD:
            sizes = list(self.window(op).sizes)
        elif op.name == "tensor.expand_shape":
            sizes = self.mixed(op.attributes["static_output_shape"], list(op.operands)[1:])
        elif op.name == "tensor.collapse_shape":
            parts = self.shape(op.operands[0])
            sizes = [self.block.product([parts[axis] for axis in group]) for group in groups_of(op)]
        elif op.name.startswith("linalg.") or op.name == ATTENTION:
            sizes = self.shape(op.operands[len(op.operands) - len(op.results) + tensor.result_number])
        elif op.name.startswith(("arith.", "math.")) or op.name in ("tensor.cast", "tensor.bitcast"):
            sizes = self.shape(next(filter(is_tensor, op.operands)))
        else:
            raise LeftToIree(f"it holds {op.name}")
        return [size if fixed < 0 else self.block.number(fixed) for size, fixed in zip(sizes, static, strict=True)]

    def empty_like(self, tensor: Any) -> Value:
        sizes = (str(size) for size, fixed in zip(self.shape(tensor), tensor.type.shape, strict=True) if fixed < 0)
        return self.block.write(f"tensor.empty({', '.join(sizes)}) : {tensor.type}", str(tensor.type))

    def slice(self, op: Any, part: Any) -> tuple[list[Value], list[Value], list[Value], list[int]]:
        """Offsets, sizes and steps for each axis of the whole, and those axes that the tensor `part` keeps."""
        *_, offsets, sizes, steps = ir.segments(op)
        static_sizes = list(op.attributes["static_sizes"])
        return (
            self.mixed(op.attributes["static_offsets"], offsets),
            self.mixed(static_sizes, sizes),
            self.mixed(op.attributes["static_strides"], steps),
            ir.kept_axes(static_sizes, part.type.shape),
        )

    def window(self, transfer: Any) -> Window:
        """What a load reads, or a store writes."""
        if transfer not in self._windows:
            self._windows[transfer] = self._window(transfer)
        return self._windows[transfer]

    def _window(self, transfer: Any) -> Window:
        part, binding = (transfer.result, transfer.operands[0]) if transfer.results else transfer.operands[:2]
        element, block = element_of(part), self.block
        bound = ir.bound_type(binding)
        if element not in BY_MLIR_NAME or element == "i1":
            raise LeftToIree(f"it works on {element}")
        if bound.encoding is not None:
            raise LeftToIree("its arrays have an encoding")
        whole = self.mixed(bound.shape, ir.segments(transfer)[-4])
        offsets, sizes, steps, kept = self.slice(transfer, part)
        strides = [block.multiply(block.product(whole[axis + 1 :]), step) for axis, step in enumerate(steps)]
        is_dense = sizes[1:] == whole[1:] and all(step.constant == 1 for step in steps)
        subspan = binding.owner
        alignment = subspan.attributes["alignment"].value if "alignment" in subspan.attributes else 1
        return Window(
            self._memory(subspan, element, block.product(whole), alignment),
            BY_MLIR_NAME[element],
            block.join(offsets, whole),
            tuple(sizes[axis] for axis in kept),
            tuple(strides[axis] for axis in kept),
            is_dense,
            is_dense and sizes == whole and len(kept) == len(whole),
            alignment,
        )

    def _memory(self, subspan: Any, element: str, length: Value, alignment: int) -> Value:
        """The binding again, as flat memory."""
        offset = [self.scalar(each) for each in ir.segments(subspan)[0]] or [self.block.number(0)]
        flat = f"memref<?x{element}, strided<[1], offset: ?>, #hal.descriptor_type<storage_buffer>>"
        text = copy_of(
            subspan.operation,
            [str(offset[0]), str(length)],
            ["index", "index"],
            [flat],
            operandSegmentSizes="array<i32: 1, 1>",
        )
        memory = self.block.write(text, flat)
        return self.block.write(f"memref.assume_alignment {memory}, {alignment} : {flat}", flat)


class ViewPrologue(Prologue):
    """For a payload that loads strided views. Its kernel is given those, and then the scalars that it froze."""

    def __init__(self, dispatch: Dispatch) -> None:
        super().__init__()
        views = [op.operands[-1] for op in dispatch.ops if op.name in (VIEW_LOAD, VIEW_STORE)]
        frozen = [op.result for op in dispatch.ops if op.name == "llvm.freeze"]
        self.arguments = [Value(f"%argument{n}", str(each.type)) for n, each in enumerate(views + frozen)]
        self._scalars |= dict(zip(views + frozen, self.arguments, strict=True))
        self._fields: dict[Any, tuple[Any, int]] = {}
        for view in views:
            _, _, sizes, strides = ir.segments(view.owner)
            static = [*view.owner.attributes["static_sizes"], *view.owner.attributes["static_strides"]]
            numbers = [number for number, each in enumerate(static, 2) if each == ir.DYNAMIC]
            self._fields |= {value: (view, number) for value, number in zip(sizes + strides, numbers, strict=True)}

    def _copy(self, op: Any, value: Any) -> Value:
        is_multiple = (
            getattr(op, "name", "") == "arith.muli" and getattr(op.operands[1].owner, "name", "") == "arith.constant"
        )
        if is_multiple and op.operands[0] in self._fields:
            return self.block.multiply(*map(self.scalar, op.operands))
        if value not in self._fields:
            return super()._copy(op, value)
        view, number = self._fields[value]
        memory, count = self.scalar(view), 1 + 2 * view.type.rank
        results = f"memref<{element_of(view)}, {view.type.memory_space}>{', index' * count}"
        text = f"memref.extract_strided_metadata {memory} : {memory.type} -> {results}"
        return Value(f"{self.block.name_for(text, 0, results=1 + count)}#{number}")

    def _window(self, transfer: Any) -> Window:
        view = transfer.operands[-1]
        _, _, *dynamic = ir.segments(view.owner)
        sizes, strides = map(
            self.mixed, (view.owner.attributes[f"static_{each}"] for each in ("sizes", "strides")), dynamic
        )
        dtype, start = BY_MLIR_NAME[element_of(view)], self.block.number(0)
        return Window(self.scalar(view), dtype, start, tuple(sizes), tuple(strides), False, False, 1, view.type.rank)


class MarkedPrologue(Prologue):
    """For a payload that views flat memory, and whose kernel is passed the operands of its `mark`."""

    def __init__(self, mark: ir.Operation, index_type: str = "index", names: Sequence[str] = ()) -> None:
        super().__init__()
        self.block = Block(index_type=index_type)
        names = names or [f"%argument{n}" for n in range(len(mark.operands))]
        self.arguments = [Value(name, str(each.type)) for name, each in zip(names, mark.operands, strict=True)]
        for each, argument in zip(mark.operands, self.arguments, strict=True):
            self._scalars[each] = self.block.cast(argument, index_type) if argument.type == "index" else argument

    def _copy(self, op: Any, value: Any) -> Value:
        if op.name == "arith.index_cast" and str(op.operands[0].type) == self.block.index_type:
            return self.scalar(op.operands[0])
        if op.name == "arith.muli" and str(value.type) == "index":
            return self.block.multiply(*map(self.scalar, op.operands))
        return super()._copy(op, value)

    def _window(self, transfer: Any) -> Window:
        view = transfer.operands[0 if transfer.results else 1].owner
        (memory,), *dynamic = ir.segments(view)
        static = [view.attributes[f"static_{each}"] for each in ("offsets", "sizes", "strides")]
        (offset,), sizes, strides = map(self.mixed, static, dynamic)
        is_dense = strides == [self.block.product(sizes[:axis:-1]) for axis in range(len(sizes))]
        dtype = BY_MLIR_NAME[element_of(memory)]
        return Window(self.scalar(memory), dtype, offset, tuple(sizes), tuple(strides), is_dense, False, 1)
