"""Norms, softmax and other reductions beside PyTorch, eager and compiled."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import wavesmith as ws
from wavesmith.bench import Row
from wavesmith.bench.timing import any_torch, gpu_torch, graph_times, require, wall_times
from wavesmith.dtypes import BF16, I64
from wavesmith.runtime.arrays import empty_on_host
from wavesmith.targets import Target

_EPS, _FP8_MAX = 1e-6, 448.0
_COPY = ws.elementwise("x")  # in a graph, it is as fast as the driver's copy or faster
_ADD_NORM = ws.rowwise("(h := stored(x + r)), h * rsqrt(mean(h * h) + 1e-6) * w")
_NORM_TO_FP8 = ws.rowwise(
    "cast((y := cast(x, 'f32') * rsqrt(mean(x * x) + 1e-6) * w) / (scale := amax(abs(y)) / 448), 'f8e4m3fn'), scale"
)


def _norm(x: Any, w: Any) -> Any:
    import torch

    return torch.nn.functional.rms_norm(x, w.shape, w, _EPS)


def _add_norm(x: Any, r: Any, w: Any) -> Any:
    return (h := x + r), _norm(h, w)


def _norm_to_fp8(x: Any, w: Any) -> Any:
    import torch

    y = _norm(x.float(), w.float())
    return (y / (scale := y.abs().amax(-1, keepdim=True) / _FP8_MAX)).to(torch.float8_e4m3fn), scale


def _in_torch(name: str) -> Callable[..., Any]:
    def call(x: Any, *others: Any) -> Any:
        import torch

        return getattr(torch.nn.functional, name)(x, *[x.shape[-1:]] * (name == "layer_norm"), *others)

    return call


class Case(NamedTuple):
    name: str
    shape: tuple[int, ...]
    inputs: str  # x for a whole array, w for a row, t for a class in each row
    ours: Any
    theirs: Callable[..., Any]
    options: dict[str, Any] = {}

    @property
    def work(self) -> str:
        return f"{self.name}, {'x'.join(map(str, self.shape))}"

    def shapes(self) -> list[tuple[int, ...]]:
        return [{"x": self.shape, "w": self.shape[-1:], "t": self.shape[:-1]}[kind] for kind in self.inputs]

    def arrays(self, torch: Any, dtype: Any, device: str) -> list[Any]:
        return [
            torch.randint(self.shape[-1], shape, device=device)
            if kind == "t"
            else torch.randn(shape, dtype=dtype, device=device)
            for kind, shape in zip(self.inputs, self.shapes(), strict=True)
        ]


def _rms_norm(*shape: int) -> Case:
    return Case("RMSNorm", shape, "xw", ws.rms_norm, _norm, {"eps": _EPS})


def _softmax(*shape: int) -> Case:
    return Case("softmax", shape, "x", ws.softmax, lambda x: x.softmax(-1))


CASES = [
    *(_rms_norm(*shape) for shape in ((32768, 4096), (1048576, 128), (8, 4096))),
    Case("add and RMSNorm", (32768, 4096), "xxw", _ADD_NORM, _add_norm),
    Case("RMSNorm to fp8", (32768, 4096), "xw", _NORM_TO_FP8, _norm_to_fp8),
    Case("LayerNorm", (131072, 768), "xww", ws.layer_norm, _in_torch("layer_norm")),
    *(_softmax(*shape) for shape in ((32768, 4096), (2048, 128256), (4096, 50257), (8, 128256))),
    Case("cross-entropy", (2048, 128256), "xt", ws.cross_entropy, _in_torch("cross_entropy")),
    Case("argmax", (8, 128256), "x", ws.argmax, lambda x: x.argmax(-1), {"axis": -1}),
    Case("sum over axis 0", (32768, 4096), "x", ws.sum, lambda x: x.sum(0), {"axis": 0}),
    Case("sum", (2**27,), "x", ws.sum, lambda x: x.sum()),
]


def precompile(target: Target) -> None:
    _COPY.precompile(target.name, empty_on_host(BF16, (1024,)))
    for case in CASES:
        pairs = zip(case.inputs, case.shapes(), strict=True)
        arrays = [empty_on_host(BF16, shape) if kind != "t" else empty_on_host(I64, shape) * 0 for kind, shape in pairs]
        case.ours.precompile(target.name, *arrays, **case.options)


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple) else [results]


def checked(case: Case, arrays: list[Any]) -> list[Any]:
    """Our results, once they are within two steps of their type of what PyTorch gets in f32."""
    import torch

    ours = _listed(case.ours(*arrays, **case.options))
    exact = _listed(case.theirs(*(each.float() if each.is_floating_point() else each for each in arrays)))
    for found, wanted in zip(ours, exact, strict=True):
        step = 2 * max(torch.finfo(found.dtype).eps, 1e-5) if found.is_floating_point() else 0
        floor = step * float(wanted.float().abs().mean()) / 64
        require(torch.allclose(found.float(), wanted.float(), step, floor), case.work)
    return ours


def _on_gpu() -> Iterator[Row]:
    torch, speedups = gpu_torch(), []
    where = torch.cuda.get_device_name()
    for case in CASES:
        arrays = case.arrays(torch, torch.bfloat16, "cuda")
        moved = sum(each.nbytes for each in (*arrays, *checked(case, arrays)))
        source = torch.zeros(moved // 4, dtype=torch.bfloat16, device="cuda")
        torch.compiler.reset()
        rivals: list[Any] = [partial(case.ours, **case.options), case.theirs, torch.compile(case.theirs, dynamic=False)]
        works = [*(partial(each, *arrays) for each in rivals), partial(_COPY, source)]
        ours, eager, inductor, copy = graph_times(works)
        beside, theirs = min(("PyTorch eager", eager), ("Inductor", inductor), key=lambda pair: pair[1])
        speedups.append(theirs / ours)
        note = f"{copy / ours:.0%} of a copy's speed" * (moved > 10**8)
        yield Row(f"{case.work}, bf16", where, ours, beside, theirs, note=note)
    yield Row("the geometric mean of those speedups", where, statistics.geometric_mean(speedups), unit="x")


def _on_cpu() -> Iterator[Row]:
    torch = any_torch()
    for case in (_rms_norm(4096, 4096), _softmax(4096, 4096)):
        arrays = case.arrays(torch, torch.float32, "cpu")
        checked(case, arrays)
        # One at a time, because each library's idle threads spin for a while.
        (ours,) = wall_times([partial(case.ours, *arrays, **case.options)])
        (theirs,) = wall_times([partial(case.theirs, *arrays)])
        yield Row(f"{case.work}, f32", "CPU", ours, "PyTorch eager", theirs)


SECTIONS = {"gpu": _on_gpu, "cpu": _on_cpu}
