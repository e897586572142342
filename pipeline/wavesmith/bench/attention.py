"""Attention beside PyTorch's kernels, beside a Triton kernel in the cycle model, and in a whole int4 model."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any

import wavesmith as ws
from wavesmith.bench import Row, Unavailable
from wavesmith.bench.timing import any_torch, copy_bandwidth, gpu_torch, graph_times, require, wall_times
from wavesmith.compiler.iree import find_compiler
from wavesmith.dtypes import BF16, I32
from wavesmith.runtime.arrays import empty_on_host
from wavesmith.targets import Target

_HEADS, _KV_HEADS, _PAGE = 32, 8, 16
_PREFILLS = ((4, 4096, 128, True), (4, 4096, 128, False), (4, 2048, 64, True))  # batch, length, size, causal
_DECODES = ((1, 8192), (32, 4096))  # batch and keys
_CHIPS = ("gfx942", "gfx950", "gfx1100", "gfx1201")
_LAYERS, _HIDDEN, _INNER, _VOCABULARY, _CONTEXT = 32, 4096, 14336, 128256, 1024  # Llama 3 8B


def _shapes(batch: int, queries: int, keys: int, size: int = 128) -> list[tuple[int, ...]]:
    return [(batch, _HEADS, queries, size), *[(batch, _KV_HEADS, keys, size)] * 2]


def _named(batch: int, length: int, size: int, causal: bool) -> str:
    return f"batch {batch}, length {length}, size {size}, {'causal' if causal else 'full'}"


def precompile(target: Target) -> None:
    def blank(*sizes: int) -> list[Any]:
        return [empty_on_host(BF16, shape) for shape in _shapes(1, *sizes)]

    for _, length, size, causal in _PREFILLS:
        ws.attention.precompile(target.name, *blank(length, length, size), causal)
    ws.attention.precompile(target.name, *blank(_CONTEXT, _CONTEXT), True, window=_CONTEXT)
    ws.attention.precompile(target.name, *blank(1, _PAGE))
    ws.paged_attention.precompile(target.name, *blank(1, _PAGE), empty_on_host(I32, (1, 1)), empty_on_host(I32, (1,)))


def _theirs(torch: Any, backend: str, *arrays: Any, causal: bool = False) -> Any:
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
        return torch.nn.functional.scaled_dot_product_attention(*arrays, is_causal=causal, enable_gqa=True)


def _beside(work: str, where: str, ours: Any, name: str, theirs: Any, times: Any = graph_times) -> Row:
    found, wanted = ours().float(), theirs().float()
    require((found - wanted).norm() < 0.02 * wanted.norm(), work)
    own, other = times([ours, theirs])
    return Row(work, where, own, name, other)


def _rivals(torch: Any) -> dict[str, str]:
    return {"PyTorch's flash": "FLASH_ATTENTION"} | ({} if torch.version.hip else {"cuDNN": "CUDNN_ATTENTION"})


def _decoding(torch: Any, random: Any, where: str) -> Iterator[Row]:
    for batch, keys in _DECODES:
        (q, k, v), work = map(random, _shapes(batch, 1, keys)), f"decoding, batch {batch}, {keys} keys"
        ours, (name, backend) = partial(ws.attention, q, k, v), list(_rivals(torch).items())[-1]
        yield _beside(work, where, ours, name, partial(_theirs, torch, backend, q, k, v))
        table = torch.randperm(batch * keys // _PAGE, device=q.device).int()
        pages = [each.unflatten(2, (-1, _PAGE)).transpose(1, 2).flatten(0, 1)[table.argsort()] for each in (k, v)]
        paged = partial(ws.paged_attention, q, *pages, table.view(batch, -1), table.new_full((batch,), keys))
        yield _beside(f"{work}, pages of {_PAGE}", where, paged, "ours, unpaged", ours)


def _prefill(torch: Any, random: Any, where: str) -> Iterator[Row]:
    for (batch, length, size, causal), (name, backend) in product(_PREFILLS, _rivals(torch).items()):
        arrays = list(map(random, _shapes(batch, length, length, size)))
        theirs = partial(_theirs, torch, backend, *arrays, causal=causal)
        yield _beside(_named(batch, length, size, causal), where, partial(ws.attention, *arrays, causal), name, theirs)
    causal_call = partial(ws.attention, *map(random, _shapes(1, 8192, 8192)), True)
    windowed, whole = graph_times([partial(causal_call, window=1024), causal_call])
    yield Row("length 8192, window 1024", where, windowed, "ours, causal", whole)


def int4_model(random: Any, layers: int, hidden: int, inner: int, vocabulary: int) -> tuple[Callable[[], Any], int]:
    """One token's step, and the bytes that it reads. As in servers, layers with one input are one matrix."""
    size, held = hidden // _HEADS, list[Any]()
    # Each half of a rotated head is a mix of both halves. The values' mix leaves them as they are.
    rotate, mixes = ws.elementwise("low * first + high * second"), random((2, 2, 1, 2, size // 2))
    mixes[:, 1, 0] = mixes.new_tensor([[1, 0], [0, 1]])[..., None]
    gate, norm, first = ws.elementwise("silu(gate) * up"), random((hidden,)), random((1, hidden))

    def matrix(rows: int, columns: int) -> Any:
        held.extend((q := ws.quantize(random((rows, columns)) / columns**0.5, "int4")).arrays.values())
        return q

    shapes = [((_HEADS + 2 * _KV_HEADS) * size, hidden), (hidden, hidden), (2 * inner, hidden)]
    weights = [[matrix(*shape) for shape in (*shapes, (hidden, inner))] for _ in range(layers)]
    caches, head = random((layers, 2, 1, _KV_HEADS, _CONTEXT, size)), matrix(vocabulary, hidden)

    def step() -> Any:
        x = first
        for (qkv, mix, gate_up, down), cache in zip(weights, caches, strict=True):
            heads = ws.linear(ws.rms_norm(x, norm), qkv).view(-1, 2, 1, size // 2)
            queries, fresh = heads[:_HEADS], heads[_HEADS:].unflatten(0, (2, -1))
            turned = rotate(queries[:, 0], mixes[0, 0], queries[:, 1], mixes[1, 0])
            rotate(fresh[:, :, 0], mixes[0], fresh[:, :, 1], mixes[1], out=cache[:, 0, :, -1].unflatten(2, (2, -1)))
            attended = ws.attention(turned.view(1, _HEADS, 1, size), *cache).view(1, hidden)
            x = ws.linear(attended, mix, epilogue="product + rest", operands={"rest": x})
            gated = gate(*ws.linear(ws.rms_norm(x, norm), gate_up).chunk(2, -1))
            x = ws.linear(gated, down, epilogue="product + rest", operands={"rest": x})
        return ws.argmax(ws.linear(ws.rms_norm(x, norm), head), axis=-1)

    return step, sum(each.nbytes for each in (*held, caches))


def _on_gpu() -> Iterator[Row]:
    torch = gpu_torch()
    random, where = partial(torch.randn, device="cuda", dtype=torch.bfloat16), torch.cuda.get_device_name()
    yield from _decoding(torch, random, where)
    step, byte_count = int4_model(random, _LAYERS, _HIDDEN, _INNER, _VOCABULARY)
    (seconds,), work = graph_times([step], calls=2), f"int4 Llama 8B, one token after {_CONTEXT}"
    yield Row(
        work, where, seconds, "its bytes, copied", byte_count / copy_bandwidth(), note=f"{1 / seconds:.0f} a second"
    )
    yield from _prefill(torch, random, where)  # last, because it lowers the GPU's clock for a while


def _on_cpu() -> Iterator[Row]:
    torch = any_torch()
    for work, queries, keys in (("f32, length 512, causal", 512, 512), ("f32, decoding, 4096 keys", 1, 4096)):
        arrays, causal = list(map(torch.randn, _shapes(1, queries, keys))), queries > 1
        theirs = partial(_theirs, torch, "FLASH_ATTENTION", *arrays, causal=causal)
        yield _beside(work, "cpu", partial(ws.attention, *arrays, causal), "PyTorch", theirs, wall_times)


def _estimated() -> Iterator[Row]:
    if not (find_compiler() and find_spec("triton") and find_spec("torch")):
        raise Unavailable("the comparison with Triton needs the compiler, Triton and PyTorch")
    from wavesmith.bench import triton_attention

    for target, (batch, length, size, causal) in product(_CHIPS, _PREFILLS):
        device, shapes = ws.SimulatedDevice(target), _shapes(batch, length, length, size)
        arrays = [any_torch().zeros(shape, dtype=any_torch().bfloat16) for shape in shapes]
        (ours,) = device.estimate(partial(ws.attention, *arrays, causal, device=device))
        theirs, tile = min(triton_attention.estimates(target, shapes, causal))
        work, where = _named(batch, length, size, causal), f"{target}, estimated"
        yield Row(work, where, ours.seconds, "Triton's best", theirs, note=f"its tile is {tile}")


SECTIONS = {"gpu": _on_gpu, "cpu": _on_cpu, "simulator": _estimated}
