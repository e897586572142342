"""Write checkpoints as publishers do. A writer takes a weight, and gives its tensors and their values."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

PRESETS = {
    "int4": {"num_bits": 4, "strategy": "group", "group_size": 32},
    "int4_zeros": {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False},
    "int4_rows": {"num_bits": 4, "strategy": "channel", "symmetric": False},
    "fp8_tensor": {"num_bits": 8, "type": "float", "strategy": "tensor"},
    "fp8_rows": {"num_bits": 8, "type": "float", "strategy": "channel"},
    "fp8_blocks": {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]},
    "mxfp4": {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8},
    "mxfp8": {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8},
    "nvfp4": {
        "num_bits": 4,
        "type": "float",
        "strategy": "tensor_group",
        "group_size": 16,
        "scale_dtype": torch.float8_e4m3fn,
    },
}
_FORMATS = {
    "int4": "pack-quantized",
    "fp8": "float-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp8": "mxfp8-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}


def compressed_tensors(preset):
    """By the package itself."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    format, args = _FORMATS[preset.partition("_")[0]], QuantizationArgs(**PRESETS[preset])
    scheme = QuantizationScheme(targets=["Linear"], weights=args, format=format)
    compressor = BaseCompressor.get_value_from_registry(format)

    def write(name, w):
        n, k = w.shape
        rows, size = args.block_structure or {"tensor": (n, k), "channel": (1, k)}.get(
            args.strategy, (1, args.group_size)
        )
        blocks = (
            torch.nn.functional.pad(w, (0, -k % size, 0, -n % rows)).unflatten(1, (-1, size)).unflatten(0, (-1, rows))
        )
        divisor = {"weight_global_scale": (448 * 6 / w.abs().max().float()).view(1)} if preset == "nvfp4" else {}
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, *divisor.values())
        scale, zero = (each.view(1) if args.strategy == "tensor" else each for each in (scale, zero))
        stored = compressor.compress({"weight": w, "weight_scale": scale, "weight_zero_point": zero, **divisor}, scheme)
        values = compressor.decompress(stored, scheme)["weight"]
        return {name.removesuffix("weight") + key: each for key, each in stored.items()}, values

    groups = {"group_0": json.loads(scheme.model_dump_json())}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}, write


def block_fp8():
    """By transformers' own quantizer, whose blocks must be whole."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    owner = type("Owner", (), {"quantization_config": FineGrainedFP8Config(weight_block_size=(32, 32))})

    def write(name, w):
        stored = Fp8Quantize(owner)._quantize_one(name, w)
        return stored, Fp8Dequantize(owner)._dequantize_one(*stored.values(), w.dtype)

    return {"quant_method": "fp8", "weight_block_size": [32, 32], "activation_scheme": "dynamic"}, write


def gpt_oss():
    """Random codes, decoded by transformers. Its plain stacks are K by N."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def write(name, w):
        blocks = torch.randint(256, (len(w), w.shape[2], w.shape[1] // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales).to(
            w.dtype
        )

    return {"quant_method": "mxfp4"}, write


def _words(codes):
    return (codes.unflatten(-1, (-1, 8)).long() << torch.arange(0, 32, 4)).sum(-1).int()


def integers(method, order=None, **more):
    """Random AWQ or GPTQ codes in groups of 32. `order` gives the columns' order from the weight's name and K."""

    def write(name, w):
        n, k = w.shape
        groups = (order(name, k) if order else torch.arange(k)) // 32
        codes, zeros, scales = (
            torch.randint(16, (k, n)),
            torch.randint(16, (k // 32, n)),
            (torch.rand(k // 32, n) / 64).half(),
        )
        if method == "awq":
            turned = [each.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1) for each in (codes, zeros)]
            stored = {"qweight": _words(turned[0]), "qzeros": _words(turned[1])}
        else:
            shifted = zeros if more.get("checkpoint_format") == "gptq_v2" else (zeros - 1) % 16
            stored = {"qweight": _words(codes.T).T, "qzeros": _words(shifted), "g_idx": groups.int()}
        values = ((codes - zeros[groups]) * scales[groups].float()).T.to(w.dtype)
        return {name.removesuffix("weight") + key: each for key, each in (stored | {"scales": scales}).items()}, values

    return {"quant_method": method, "bits": 4, "group_size": 32, **more}, write


def save(folder, tensors, config, shards=1):
    """Shards take the tensors in turn, so a weight's are in several."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = {
        name: f"model-{number % shards}.safetensors" if shards > 1 else "model.safetensors"
        for number, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file(
            {name: tensors[name].contiguous() for name in files if files[name] == file}, folder / file, {"format": "pt"}
        )
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def publish(source, folder, writer, pattern=r"(proj|\.w\d)(\.weight)?$", shards=2):
    """Write a plain model's quantized checkpoint to `folder`, and replace its weights with that one's values."""
    (settings, write), config = writer, json.loads((source / "config.json").read_text())
    plain, tensors = load_file(source / "model.safetensors"), {}
    for name, w in plain.items():
        stored, plain[name] = write(name, w) if re.search(pattern, name) else ({name: w}, w)
        tensors |= stored
    save(source, plain, config)
    return save(folder, tensors, config | {"quantization_config": settings}, shards)
