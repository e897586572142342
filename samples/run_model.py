"""Compile an exported program, give it weights, and run its MI300X machine code in the simulator."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

import wavesmith as ws

random = np.random.default_rng(0)
x = random.normal(size=(77, 128)).astype(bfloat16)
up = random.normal(0, 0.1, (512, 128)).astype(bfloat16)
down = random.normal(0, 0.1, (128, 256)).astype(bfloat16)
device = ws.SimulatedDevice("mi300x")

with tempfile.TemporaryDirectory() as folder:
    source, bundle = Path(__file__).with_name("model.mlir"), Path(folder, "model.wsb")
    command = [sys.executable, "-m", "wavesmith", "compile", str(source), "--target", "mi300x", "-o", str(bundle), "-q"]
    subprocess.run(command, check=True, timeout=300)
    # The path of an .irpa, .safetensors or .gguf file would do as well.
    model = ws.load(bundle, device, parameters={"up.weight": up, "down.weight": down})["model"]

result = model(x).astype(np.float32)
for name, _ in device.launches:
    print("launched", name)

gate, value = np.split(x.astype(np.float32) @ up.astype(np.float32).T, 2, axis=1)
expected = x.astype(np.float32) + (gate / (1 + np.exp(-gate)) * value) @ down.astype(np.float32).T
np.testing.assert_allclose(result, expected, rtol=0.02, atol=0.05)
print(f"largest difference from NumPy in f32: {np.abs(result - expected).max():.3f}")
