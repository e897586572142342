"""Matrix products beside PyTorch's BLAS, stock IREE and NumPy, and their gfx code as the simulator counts it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import wavesmith as ws
from wavesmith.bench import Row, Unavailable
from wavesmith.bench.timing import gpu_times, gpu_torch, graph_times, require, wall_times
from wavesmith.bundle.conventions.matrix import Size
from wavesmith.bundle.manifest import Bundle
from wavesmith.codegen.templates import render
from wavesmith.compiler import iree
from wavesmith.compiler.build import Source
from wavesmith.dtypes import BF16, F16, DType
from wavesmith.isa.summary import summarize
from wavesmith.ops.kernel_list import read_entry
from wavesmith.ops.program.family import stock
from wavesmith.runtime.arrays import empty_on_host
from wavesmith.runtime.devices import SimulatedDevice, find_device
from wavesmith.runtime.loading import Kernels
from wavesmith.sim import Counters
from wavesmith.targets import TARGETS, Target

_HIPBLASLT, _CUBE, _LAYER = Size(3072, 3264, 1536), Size(4096, 4096, 4096), Size(4096, 4096, 1024)
_TIMED = [(dtype, size) for dtype in (F16, BF16) for size in (_HIPBLASLT, _CUBE)]
_FEW_HUNDRED_ROWS = Size(256, 4096, 4096), Size(256, 4096, 14336), Size(256, 14336, 4096)


def _named(dtype: DType, size: Size) -> str:
    return f"{dtype} M={size.m} N={size.n} K={size.k}"


def _stock(dtype: DType, size: Size, target: Target) -> Bundle:
    source = Source("the stock product", render("gemm/stock.mlir", element=dtype.mlir, **size._asdict()).encode())
    return stock(source, target, "matmul")


def _zeros(dtype: DType, *shapes: tuple[int, int]) -> list[Any]:
    arrays = [empty_on_host(dtype, shape) for shape in shapes]
    for array in arrays:
        array[...] = 0
    return arrays


def precompile(target: Target) -> None:
    for dtype, size in _TIMED:
        ws.matmul.precompile(target.name, *_zeros(dtype, (size.m, size.k), (size.k, size.n)))
        _stock(dtype, size, target)
    for m, n, k, _ in _FEW_HUNDRED_ROWS:
        ws.linear.precompile(target.name, *_zeros(BF16, (m, k), (n, k)))


def _on_gpu() -> Iterator[Row]:
    torch = gpu_torch()
    where, target = torch.cuda.get_device_name(), find_device(torch.device("cuda")).target
    library = "hipBLASLt" if target.driver == "hip" else "cuBLAS"
    for dtype, size in _TIMED:
        work, torch_dtype = f"matmul, {_named(dtype, size)}", getattr(torch, dtype.long_name)
        a, b = (torch.randn(shape, device="cuda", dtype=torch_dtype) for shape in ((size.m, size.k), (size.k, size.n)))
        out, exact = torch.empty_like(a @ b), a.double() @ b.double()
        products: list[Callable[..., Any]] = [ws.matmul, torch.matmul, Kernels(_stock(dtype, size, target))["matmul"]]
        for product in products:
            require((product(a, b, out=out.zero_()) - exact).norm() < torch.finfo(torch_dtype).eps * exact.norm(), work)
        ours, blas, stock = gpu_times([partial(product, a, b, out=out) for product in products])
        rate = f"{2 * size.m * size.n * size.k / ours / 1e12:.0f} TFLOP/s"
        yield Row(work, where, ours, library, blas, note=rate)
        yield Row(work, where, ours, "stock IREE", stock)
    for m, n, k, _ in _FEW_HUNDRED_ROWS:
        work = f"linear, {_named(BF16, Size(m, n, k))}"
        x, w = (torch.randn(rows, k, device="cuda", dtype=torch.bfloat16) for rows in (m, n))
        exact = x.double() @ w.double().T
        require((ws.linear(x, w) - exact).norm() < torch.finfo(x.dtype).eps * exact.norm(), work)
        ours, blas = graph_times([partial(each, x, w) for each in (ws.linear, torch.nn.functional.linear)])
        yield Row(work, where, ours, library, blas, note="in a graph")


def _on_cpu() -> Iterator[Row]:
    a, b, out = np.random.default_rng(0).standard_normal((3, 1024, 1024), np.float32)
    for work, right in (("matmul, f32 1024^3", b), ("the same, B transposed", b.T)):
        require(np.allclose(ws.matmul(a, right, out=out), a @ right, atol=1e-3), work)
        # One after the other: NumPy's threads spin for a while after a call, and would slow ours.
        (ours,), (theirs,) = (
            wall_times([partial(each, a, right, out=out)], calls=5) for each in (ws.matmul, np.matmul)
        )
        yield Row(work, "CPU", ours, "NumPy", theirs, note=f"{2 * 1024**3 / ours / 1e9:.0f} GFLOP/s")


def _compiled(op: str, target: Target, **entry: Any) -> Bundle:
    return read_entry("product", {"op": op, "dtype": "bf16", **entry}).build(target)


def _first_workgroup(bundle: Bundle, target: Target, *shapes: tuple[int, int]) -> tuple[str, Counters]:
    device = SimulatedDevice(target.name, workgroups=(0,))
    (kernel,) = Kernels(bundle, device).values()
    kernel(*_zeros(BF16, *shapes))
    (launch,) = device.launches
    return launch


def _main_loop() -> Iterator[Row]:
    target, (m, n, k, _) = TARGETS["gfx950"], _HIPBLASLT
    figures = []
    for bundle in (_compiled("matmul", target, m=m, n=n, k=k), _stock(BF16, _HIPBLASLT, target)):
        name, counters = _first_workgroup(bundle, target, (m, k), (k, n))
        module = next(each for each in bundle.manifest.modules if each.dispatches[0].name == name)
        loop = summarize(bundle.assembly(module), target)[name].main_loop
        assert loop
        figures.append((loop, 100 * counters.main_loop_lds_bank_conflicts / counters.main_loop_lds_passes))
    (ours, our_loss), (stock, stock_loss) = figures
    work = f"main loop, {_named(BF16, _HIPBLASLT)}"
    spread = f"at most {ours.longest_load_run} loads in a row; stock IREE {stock.longest_load_run}"
    ratios = ours.instructions_per_matrix, "stock IREE", stock.instructions_per_matrix
    yield Row(work, "gfx950 code", *ratios, "instructions an MFMA", spread)
    yield Row(
        "the same: LDS cycles lost to bank conflicts",
        "sim:gfx950",
        our_loss,
        unit="%",
        note=f"stock IREE {stock_loss:.1f}%",
    )


def _dynamic_rows() -> Iterator[Row]:
    m, n, k, _ = _LAYER
    for target in (TARGETS["gfx942"], TARGETS["gfx1201"]):
        fixed, dynamic, general = (
            _first_workgroup(_compiled("linear", target, **sizes), target, (m, k), (n, k))[1].total_instructions
            for sizes in ({"m": m, "n": n, "k": k}, {"n": n, "k": k}, {})
        )
        for work, count in (
            (f"a full tile, linear, {_named(BF16, _LAYER)}, M dynamic", dynamic),
            ("the same, M, N and K dynamic", general),
        ):
            yield Row(
                work,
                f"sim:{target.name}",
                count,
                "M fixed",
                fixed,
                "wave instructions",
                f"{count / fixed:.3f}x as many",
            )


def _counted() -> Iterator[Row]:
    if not iree.find_compiler():
        raise Unavailable("it needs the compiler")
    yield from _main_loop()
    yield from _dynamic_rows()


SECTIONS = {"gpu": _on_gpu, "cpu": _on_cpu, "simulator": _counted}
