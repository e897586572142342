"""Run sample inputs through the public functions."""

import numpy as np
import torch

import wavesmith as ws
from wavesmith.dtypes import find_dtype
from wavesmith.ops.attention.checks import Sizes, check, sample_inputs
from wavesmith.ops.attention.spec import Spec

FEW, MANY = Sizes(2, 4, 2, 2, 290), Sizes(2, 3, 1, 50, 135)


def spec_of(dtype="bf16", size=64, **keys):
    return Spec.from_entry(
        "paged_attention" if "page_size" in keys else "attention", dict(dtype=dtype, size=size, **keys)
    )


def tensor_of(value):
    if not isinstance(value, np.ndarray):
        return value
    bits = torch.from_numpy(np.ascontiguousarray(value).view(f"i{value.itemsize}"))
    return bits.view(getattr(torch, find_dtype(str(value.dtype)).long_name))


def by_token(tensor):
    """The same values, as [batch, length, heads, size] in memory."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def check_sizes(place, spec, sizes, seed=0, **options):
    given, inputs = spec.given, sample_inputs(spec, sizes, np.random.default_rng(seed))
    tensors = {name: tensor_of(each) for name, each in inputs.items()}
    tensors |= {name: by_token(tensors[name]) for name in ("qk", "v")[seed % 2]}
    options |= {"causal": given.causal, "softcap": given.softcap, "score": given.score, "return_lse": given.lse}
    found = place.run(ws.paged_attention if given.page_size else ws.attention, **tensors, **options)
    check(spec, inputs, [each.float().numpy() for each in found] if given.lse else found.float().numpy())


def randoms(dtype, heads=4, kv_heads=2, queries=50, keys=135, size=64, batch=1):
    generator = torch.Generator().manual_seed(queries + keys)
    shapes = [(batch, heads, queries, size), *[(batch, kv_heads, keys, size)] * 2]
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def sdpa(q, k, v, dtype=torch.float64, **options):
    arrays = (each.to(dtype) for each in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*arrays, enable_gqa=True, **options).double()
