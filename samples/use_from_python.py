"""Call kernels from Python: python samples/use_from_python.py kernels.wsb"""

import sys

import ml_dtypes
import numpy as np

import wavesmith as ws

if len(sys.argv) != 2:
    sys.exit("give the bundle that `wavesmith compile samples/kernels.toml --target gfx942 -o kernels.wsb` writes")

random = np.random.default_rng(0)
x, y = random.standard_normal((2, 300, 1024), np.float32)

# An expression is compiled on first use, and kept in the disk cache.
saxpy = ws.elementwise("a * x + y")
error = np.abs(saxpy(a=2.0, x=x, y=y) - (2 * x + y)).max()
print(f"a * x + y on the CPU differs from NumPy by at most {error:g}")

# A bundle needs no compiler. Here its gfx942 machine code runs in the simulator.
mi300x = ws.SimulatedDevice("mi300x")
kernels = ws.load(sys.argv[1], device=mi300x)
kernels["bias_gelu"](x.astype(ml_dtypes.bfloat16), y[0].astype(ml_dtypes.bfloat16))
for variant, counters in mi300x.launches:
    print(
        f"gelu(x + bias) on gfx942 took the variant {variant}: {counters.total_instructions:,} wave instructions,"
        f" {counters.nontemporal_bytes_loaded:,} of {counters.bytes_loaded:,} bytes loaded nontemporally"
    )
