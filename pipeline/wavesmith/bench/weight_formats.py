"""Linear layers in the formats that checkpoints are published in."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np

import wavesmith as ws
from wavesmith.bench import Row
from wavesmith.bench.timing import cold_times, copies_of, copy_bandwidth, gpu_torch, require
from wavesmith.dtypes import BF16
from wavesmith.ops.weights.samples import sample_weights
from wavesmith.ops.weights.schemes import Scheme, scheme_of
from wavesmith.runtime.arrays import empty_on_host
from wavesmith.targets import Target

_SHAPE = _N, _K = 14336, 4096
SCHEMES = {
    "int4": scheme_of(Scheme(format="int4", scale_dtype="bf16")),
    "int4 with zero points": scheme_of(Scheme(format="int4", scale_dtype="bf16", zeros=True)),
    **{name: scheme_of(Scheme(format=name)) for name in ("mxfp4", "nvfp4", "fp8_block", "nf4")},
}


def blank(scheme: Scheme, shape: tuple[int, ...]) -> ws.Quantized:
    return ws.Quantized.unchecked(
        scheme, shape, "bf16", [empty_on_host(*kind) for kind in scheme.parts(shape).values()]
    )


def on_gpu(scheme: Scheme, shape: tuple[int, ...]) -> ws.Quantized:
    torch, parts = gpu_torch(), sample_weights(scheme, shape, np.random.default_rng(0), every_level=True).values()
    moved = [
        torch.from_numpy(each.reshape(-1).view(np.uint8)).cuda().view(getattr(torch, each.dtype.name)) for each in parts
    ]
    return ws.Quantized.unchecked(scheme, shape, "bf16", moved)


def precompile(target: Target) -> None:
    for scheme in SCHEMES.values():
        ws.linear.precompile(target.name, empty_on_host(BF16, (1, _K)), blank(scheme, _SHAPE))
        ws.dequantize.precompile(target.name, blank(scheme, _SHAPE))


def _pytorchs_int4(torch: Any, q: ws.Quantized) -> tuple[Callable[..., Any], list[Any]]:
    """It takes a byte's first code in the high half, and a scale and an offset for each group."""
    data, scales = q.data.view(_N, -1), q.absmax.view(_N, -1).T
    weights = (
        torch._convert_weight_to_int4pack((data << 4) | (data >> 4), 8),
        torch.stack([scales, scales * 0], -1).contiguous(),
    )
    return lambda x, own: torch._weight_int4pack_mm(x, own[0], q.block_size, own[1]), copies_of(weights)


def _rows(name: str, q: ws.Quantized, counts: Sequence[int], bandwidth: float) -> Iterator[Row]:
    torch, plain, scheme = gpu_torch(), ws.dequantize(q), SCHEMES[name]
    where, library = torch.cuda.get_device_name(), "hipBLAS" if torch.version.hip else "cuBLAS"
    copies = [ws.Quantized.unchecked(scheme, _SHAPE, "bf16", each) for each in copies_of(list(q.arrays.values()))]
    plain_copies = [each for (each,) in copies_of([plain])]
    for m in counts:
        x, work = torch.randn(m, _K, device="cuda", dtype=torch.bfloat16), f"{name} {_N}x{_K}, {m} row{'s' * (m > 1)}"
        expected = x.float() @ plain.float().T
        require((ws.linear(x, q).float() - expected).norm() < 0.01 * expected.norm(), work)
        rivals: dict[str, Any] = {f"{library} in bf16": (torch.nn.functional.linear, plain_copies)}
        rivals |= {"our bf16": (ws.linear, plain_copies)} if m > 128 else {}
        rivals |= {"_weight_int4pack_mm": _pytorchs_int4(torch, q)} if name == "int4" and m <= 32 else {}
        ours, *others = cold_times([(partial(each, x), own) for each, own in ((ws.linear, copies), *rivals.values())])
        note = f"{scheme.bytes_of(_SHAPE) / ours / bandwidth:.0%} of a copy's bandwidth" * (m <= 16)
        yield from (Row(work, where, ours, rival, time, note=note) for rival, time in zip(rivals, others, strict=True))


def _on_gpu() -> Iterator[Row]:
    """The fewest rows go first, because large products lower the GPU's clock for a while."""
    bandwidth, weights = copy_bandwidth(), {name: on_gpu(scheme, _SHAPE) for name, scheme in SCHEMES.items()}
    for counts, (name, q) in product(((1, 8, 16), (32, 64, 128), (2048,)), weights.items()):
        yield from _rows(name, q, counts, bandwidth)


def _estimated() -> Iterator[Row]:
    def estimate(chip: str, m: int, weights: Any) -> list[Any]:
        device = ws.SimulatedDevice(chip)
        return device.estimate(partial(ws.linear, empty_on_host(BF16, (m, _K)), weights, device=device))  # type: ignore[no-any-return]

    for chip in ("gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201"):
        (found,), peak = (
            estimate(chip, 1, blank(SCHEMES["int4"], _SHAPE)),
            ws.SimulatedDevice(chip).target.gigabytes_per_second,
        )
        note = (
            f"bound by {found.bound}; {SCHEMES['int4'].bytes_of(_SHAPE) / found.seconds / peak / 1e9:.0%} of the peak"
        )
        yield Row(f"int4 {_N}x{_K}, 1 row", f"{chip}, estimated", found.seconds, note=note)
    schemes = {"int4": SCHEMES["int4"], "fp8_block, x too": scheme_of(Scheme(format="fp8_block", quantizes_x=True))}
    for chip in ("gfx942", "gfx1201"):
        for name, m in (("int4", 64), ("int4", 128), *((name, 2048) for name in schemes)):
            both = blank(schemes[name], _SHAPE), empty_on_host(BF16, _SHAPE)
            ours, plain = (sum(each.seconds for each in estimate(chip, m, weights)) for weights in both)
            yield Row(f"{name} {_N}x{_K}, {m} rows", f"{chip}, estimated", ours, "our bf16", plain)


SECTIONS = {"gpu": _on_gpu, "simulator": _estimated}
