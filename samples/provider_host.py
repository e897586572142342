"""A host that knows wavesmith only as an entry point. Usage: python provider_host.py [cpu | sim:gfx942]"""

import sys
from importlib.metadata import entry_points

import numpy as np

graph = {
    "format": 1,
    "inputs": {
        "x": {"dtype": "f32", "shape": [48, 64]},
        "weight": {"dtype": "f32", "shape": [64, 32], "strides": [1, 64]},  # stored transposed
        "bias": {"dtype": "f32", "shape": [32]},
    },
    "nodes": [
        {"op": "matmul", "inputs": ["x", "weight"], "output": "product"},
        {"op": "add", "inputs": ["product", "bias"], "output": "biased"},
        {"op": "relu", "inputs": ["biased"], "output": "y"},
    ],
    "outputs": {"y": {"dtype": "f32", "shape": [48, 32]}},
}
provider = entry_points(group="kernel_providers")["wavesmith"].load()(*sys.argv[1:])
if not (support := provider.supports(graph)):
    sys.exit(f"not supported: {support.reason}")
plan = provider.build(graph)
x, weight, bias, y = (np.random.rand(*shape).astype("f4") for shape in ((48, 64), (32, 64), (32,), (48, 32)))
buffers = {name: array.ctypes.data for name, array in {"x": x, "weight": weight, "bias": bias, "y": y}.items()}
workspace = np.empty(plan.workspace_size, np.uint8)
plan.execute(buffers, workspace.ctypes.data, stream=None)
print(f"{support.kernel}: largest error {abs(y - np.maximum(x @ weight.T + bias, 0)).max():.1e}")
