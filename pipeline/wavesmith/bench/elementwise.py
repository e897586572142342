"""Elementwise kernels beside PyTorch, stock IREE and NumPy."""

import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import wavesmith as ws
from wavesmith.bench import Row
from wavesmith.bench.timing import gpu_times, gpu_torch, require, wall_times
from wavesmith.bundle.manifest import Bundle
from wavesmith.codegen.templates import render
from wavesmith.compiler.build import Source
from wavesmith.dtypes import BF16, DTYPES, DType, Kind
from wavesmith.ops.program.family import stock
from wavesmith.runtime.arrays import empty_on_host
from wavesmith.runtime.devices import find_device
from wavesmith.runtime.loading import Kernels
from wavesmith.targets import Target

_ADD_TYPES = [DTYPES[name] for name in ("f32", "bf16", "i8")]
_SWIGLU, _BIAS_GELU = ws.elementwise("silu(g) * u"), ws.elementwise("gelu(x + bias)")
_ROWS, _COLUMNS = 32768, 4096
_COPY = ws.elementwise("x")
# What it is, the kernel, and each input's shape with the order in which the kernel gets its axes.
_VIEWS: list[tuple[str, Any, list[tuple[tuple[int, ...], tuple[int, ...]]]]] = [
    ("x + y.T, 8192x8192", ws.add, [((8192, 8192), (0, 1)), ((8192, 8192), (1, 0))]),
    ("a transpose, 8192x8192", _COPY, [((8192, 8192), (1, 0))]),
    ("NCHW to NHWC, 64x256x56x56", _COPY, [((64, 256, 56, 56), (0, 2, 3, 1))]),
    ("rows of 3 plus a row, 2^25 rows", ws.add, [((2**25, 3), (0, 1)), ((3,), (0,))]),
]


def _stock_add(dtype: DType, target: Target) -> Bundle:
    add = "arith.addf" if dtype.kind == Kind.FLOAT else "arith.addi"
    source = Source("the stock add", render("elementwise/stock_add.mlir", element=dtype.mlir, add=add).encode())
    return stock(source, target, "add")


def precompile(target: Target) -> None:
    for dtype in _ADD_TYPES:
        ws.add.precompile(target.name, *[empty_on_host(dtype, (1024,))] * 2)
        _stock_add(dtype, target)
    matrix = empty_on_host(BF16, (2, _COLUMNS))
    _SWIGLU.precompile(target.name, matrix, matrix)
    _BIAS_GELU.precompile(target.name, matrix, matrix[0])
    for _, kernel, inputs in _VIEWS:
        arrays = [empty_on_host(BF16, shape).transpose(order) for shape, order in inputs]
        kernel.precompile(target.name, *arrays, out=empty_on_host(BF16, arrays[0].shape))


def _adds(torch: Any, where: str) -> Iterator[Row]:
    target = find_device(torch.device("cuda")).target
    for dtype in _ADD_TYPES:
        work = f"add, {dtype}, 2^27+77 elements"
        a, b = ((torch.randn(2**27 + 77, device="cuda") * 30).to(getattr(torch, dtype.long_name)) for _ in range(2))
        out = torch.empty_like(a)
        adds: list[Callable[..., Any]] = [ws.add, torch.add, Kernels(_stock_add(dtype, target))["add"]]
        for add in adds:
            require(torch.equal(add(a, b, out=out.zero_()), a + b), work)
        ours, eager, stock = gpu_times([partial(add, a, b, out=out) for add in adds])
        yield Row(work, where, ours, "PyTorch eager", eager, note=f"{3 * a.nbytes / ours / 1e12:.2f} TB/s")
        yield Row(work, where, ours, "stock IREE", stock)


def _fusions(torch: Any, where: str) -> Iterator[Row]:
    functional = torch.nn.functional
    x, u = (torch.randn(_ROWS, _COLUMNS, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    cases: list[tuple[str, Callable[..., Any], Callable[..., Any], Any]] = [
        ("silu(g) * u", _SWIGLU, lambda g, u: functional.silu(g) * u, u),
        ("gelu(x + bias)", _BIAS_GELU, lambda x, bias: functional.gelu(x + bias), u[0].clone()),
    ]
    for text, kernel, function, second in cases:
        work, compiled = f"{text}, bf16, {_ROWS}x{_COLUMNS}", torch.compile(function, dynamic=False)
        require(torch.allclose(kernel(x, second).float(), function(x.float(), second.float()), 2**-8, 1e-6), work)
        ours, theirs = gpu_times([partial(kernel, x, second), partial(compiled, x, second)])
        yield Row(work, where, ours, "torch.compile", theirs)


def _views(torch: Any, where: str) -> Iterator[Row]:
    """Both sides write a dense result."""
    for text, kernel, inputs in _VIEWS:
        arrays = [torch.randn(shape, device="cuda", dtype=torch.bfloat16).permute(order) for shape, order in inputs]
        work, out = f"{text}, bf16", arrays[0].new_empty(arrays[0].shape)
        function: Callable[..., Any] = (lambda x, y: x + y) if kernel is ws.add else lambda x: x.contiguous()
        compiled = torch.compile(function, dynamic=False)
        require(torch.equal(kernel(*arrays, out=out), function(*arrays)) and compiled(*arrays).is_contiguous(), work)
        ours, theirs = gpu_times([partial(kernel, *arrays, out=out), partial(compiled, *arrays)])
        yield Row(work, where, ours, "torch.compile", theirs)


def _on_gpu() -> Iterator[Row]:
    torch = gpu_torch()
    for part in (_adds, _fusions, _views):
        yield from part(torch, torch.cuda.get_device_name())


def _on_cpu() -> Iterator[Row]:
    work, saxpy = "a * x + y with out=, f32, 2^25 elements", ws.elementwise("a * x + y")
    x, y, out = np.random.default_rng(0).standard_normal((3, 2**25), np.float32)

    def with_numpy() -> None:
        np.add(np.multiply(x, 2.5, out=out), y, out=out)

    require(np.allclose(saxpy(2.5, x, y, out=out), 2.5 * x + y, 1e-6, 1e-6), work)
    tracemalloc.start()
    saxpy(2.5, x, y, out=out)
    _, allocated = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    ours, in_place, plain = wall_times(
        [lambda: saxpy(2.5, x, y, out=out), with_numpy, lambda: np.add(2.5 * x, y, out=out)]
    )
    yield Row(work, "CPU", ours, "NumPy, with no temporary", in_place, note=f"ours allocates {allocated:,} bytes")
    yield Row(work, "CPU", ours, "NumPy, as usually written", plain)


SECTIONS = {"gpu": _on_gpu, "cpu": _on_cpu}
