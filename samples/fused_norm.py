"""A residual add, RMSNorm and fp8 quantization of each row, as one kernel on a simulated MI300X."""

import numpy as np
from ml_dtypes import bfloat16

import wavesmith as ws

fused = ws.rowwise("""
    (h := stored(x + residual)),
    cast((y := cast(h, 'f32') * rsqrt(mean(h * h) + eps) * weight) / (scale := amax(abs(y)) / 240), 'f8e4m3fnuz'),
    scale
""")

random, mi300x = np.random.default_rng(0), ws.SimulatedDevice("mi300x")
x, residual, weight = (random.standard_normal(shape).astype(bfloat16) for shape in ((16, 4096), (16, 4096), 4096))
h, codes, scale = fused(x=x, residual=residual, weight=weight, eps=1e-6, device=mi300x)

exact = h.astype("f8") / np.sqrt((h.astype("f8") ** 2).mean(-1, keepdims=True) + 1e-6) * weight.astype("f8")
error = np.linalg.norm(codes.astype("f8") * scale - exact) / np.linalg.norm(exact)
((variant, counters),) = mi300x.launches
print(f"one launch of {variant} streamed {counters.nontemporal_bytes_loaded:,} bytes, and fp8 cost {error:.1%}")
