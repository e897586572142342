"""Write tests/checkpoints/data/ with AutoAWQ's and AutoGPTQ's own packers, beside the values that they decode.

Neither package installs beside today's PyTorch, so this loads their layers by path. Give it a folder into which the
wheels of autoawq 0.2.7.post3 and auto-gptq 0.7.1 were unzipped.
"""

import importlib
import json
import sys
import types
from pathlib import Path

import torch
from safetensors.torch import save_file

DATA = Path(__file__).parents[1] / "tests" / "checkpoints" / "data"
N, K = 32, 192


def load(source, name):
    """Without running the packages' __init__ files."""
    parts = name.split(".")
    for end in range(1, len(parts)):
        package = sys.modules.setdefault(".".join(parts[:end]), types.ModuleType(".".join(parts[:end])))
        package.__path__ = [str(source.joinpath(*parts[:end]))]
    return importlib.import_module(name)


def layer_with(groups):
    """A layer whose weights lie on a random grid, and its scales and zero points as [N, groups]."""
    count = int(groups.max()) + 1
    scales, zeros = (torch.rand(N, count) / 50 + 0.01).half(), torch.randint(1, 16, (N, count)).half()
    layer = torch.nn.Linear(K, N, bias=False).half()
    layer.weight.data = (torch.randint(16, (N, K)) - zeros[:, groups]) * scales[:, groups]
    return layer, scales, zeros


def save(name, settings, packed, values):
    (folder := DATA / name).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}) + "\n")
    tensors = {f"layer.{key}": each.contiguous() for key, each in packed.state_dict().items()}
    save_file(tensors | {"expected": values.contiguous()}, folder / "model.safetensors")


def main(source):
    torch.manual_seed(0)
    gemm = load(source, "awq.utils.packing_utils") and load(source, "awq.modules.linear.gemm")
    layer, scales, zeros = layer_with(torch.arange(K) // 64)
    packed = gemm.WQLinear_GEMM.from_linear(layer, 4, 64, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    values = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 64).T
    save("awq", {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}, packed, values)

    kind = load(source, "auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    for name, size, order in (("gptq_ordered", 128, torch.randperm(K)), ("gptq_whole_rows", -1, torch.arange(K))):
        groups = order // (size if size > 0 else K)
        packed = kind(4, size, K, N, bias=False)
        packed.pack(*layer_with(groups), groups.int())
        settings = {"quant_method": "gptq", "bits": 4, "group_size": size, "desc_act": size > 0, "sym": False}
        save(name, settings, packed, packed(torch.eye(K).half()).T)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
