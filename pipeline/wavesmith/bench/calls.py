"""The host's time for a call whose kernel is too small to matter."""

from collections.abc import Iterator

import wavesmith as ws
from wavesmith.bench import Row
from wavesmith.bench.timing import Work, gpu_torch, require, wall_times
from wavesmith.dtypes import BF16
from wavesmith.runtime.arrays import empty_on_host
from wavesmith.targets import Target

_ITEMS = 1024


def precompile(target: Target) -> None:
    x = empty_on_host(BF16, (_ITEMS,))
    ws.add.precompile(target.name, x, x)
    ws.select.precompile(target.name, x, "x > 0")
    ws.quantize.precompile(target.name, x)


def _on_gpu() -> Iterator[Row]:
    torch = gpu_torch()
    x, y, out = (torch.randn(_ITEMS, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    require(torch.equal(ws.add(x, y, out=out), x + y) and torch.equal(ws.add(x, y), out), "add")
    require(torch.equal(ws.select(x, "x > 0"), x[x > 0]), "select")
    require(torch.equal(ws.quantize(x).absmax, x.view(-1, 64).abs().amax(1).float()), "quantize")
    cases: list[tuple[str, Work, str, Work]] = [
        ("add with out=", lambda: ws.add(x, y, out=out), "torch.add", lambda: torch.add(x, y, out=out)),
        ("add", lambda: ws.add(x, y), "torch.add", lambda: torch.add(x, y)),
        ("select", lambda: ws.select(x, "x > 0"), "x[x > 0]", lambda: x[x > 0]),
        ("quantize", lambda: ws.quantize(x), "ws.add", lambda: ws.add(x, y)),
    ]
    for name, work, beside, rival in cases:
        ours, theirs = wall_times([work, rival], calls=1000, wait=torch.cuda.synchronize)
        described, where = f"{name}, bf16, {_ITEMS:,} elements, a call", torch.cuda.get_device_name()
        yield Row(described, where, ours, beside, theirs, note=f"{ours / theirs:.2f}x its time")


SECTIONS = {"gpu": _on_gpu}
