"""Files that a format's owner wrote decode to the owner's values, and damaged ones are refused by name."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import wavesmith as ws
from checkpoints.publishing import PRESETS, block_fp8, compressed_tensors, gpt_oss, integers, save
from quantize.support import assert_same_bits, dequantize, to_numpy

DATA, NAME = Path(__file__).with_name("data"), "model.layers.0.mlp.up_proj.weight"


def written(folder, writer, shape=(136, 160), dtype=torch.bfloat16, name=NAME, shards=2):
    torch.manual_seed(0)
    (settings, write), w = writer, (torch.randn(shape) * torch.rand(shape[-1]) + 0.2).to(dtype)
    tensors, values = write(name, w)
    config = {"dtype": str(dtype).removeprefix("torch."), "quantization_config": settings}
    return save(folder, tensors | {"model.norm.weight": w[0].clone()}, config, shards), tensors, config, values


def assert_decodes_to(place, folder, values, name=NAME):
    ((found, q),) = ws.Quantized.load(folder).items()
    assert found == name
    assert_same_bits(dequantize(place, q) + 0, to_numpy(values.contiguous()) + 0)  # owners differ on the sign of zero
    return q


@pytest.mark.parametrize("preset", PRESETS)
def test_compressed_tensors(real_place, tmp_path, preset):
    folder, _, _, values = written(
        tmp_path, compressed_tensors(preset), (13, 100) if preset == "int4_rows" else (136, 160)
    )
    q = assert_decodes_to(real_place, folder, values)
    assert sum(each.nbytes for each in q.arrays.values()) < 1.06 * sum(each.stat().st_size for each in folder.iterdir())
    ws.Quantized.save(tmp_path / "ours.safetensors", {NAME: q})
    assert_decodes_to(real_place, tmp_path / "ours.safetensors", values)


@pytest.mark.parametrize("name", ["awq", "gptq_ordered", "gptq_whole_rows"])
def test_awq_and_gptq(real_place, name):
    values = load_file(DATA / name / "model.safetensors")["expected"]
    q = assert_decodes_to(real_place, DATA / name, values, "layer.weight")
    assert (q.order is not None, q.block_size) == {"awq": (False, 64), "gptq_ordered": (True, 128)}.get(
        name, (False, 0)
    )


@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
def test_both_versions_of_gptq_with_zero_points_of_0(real_place, tmp_path, layout):
    folder, _, _, values = written(tmp_path, integers("gptq", checkpoint_format=layout), dtype=torch.float16)
    assert_decodes_to(real_place, folder, values)


def test_fp8_with_inverse_scales(real_place, tmp_path):
    folder, _, _, values = written(tmp_path, block_fp8(), (96, 160))
    assert assert_decodes_to(real_place, folder, values).quantizes_x


def test_gpt_oss(real_place, tmp_path):
    name = "model.layers.0.mlp.experts.gate_up_proj"
    folder, _, _, values = written(tmp_path, gpt_oss(), (3, 64, 10), name=name)
    assert_decodes_to(real_place, folder, values.mT, name)


def test_older_checkpoints_have_their_settings_in_a_file_of_their_own(tmp_path):
    folder, tensors, _, values = written(tmp_path, integers("awq"), dtype=torch.float16)
    save(folder, tensors, {}, shards=2)
    (folder / "quant_config.json").write_bytes(b'\xef\xbb\xbf{"w_bit": 4, "q_group_size": 32, "version": "GEMM"}\r\n')
    assert np.array_equal(ws.dequantize(ws.Quantized.load(folder)[NAME]), values.numpy())


def test_a_stored_file_of_each_new_format_still_opens():
    found = ws.Quantized.load(DATA / "format-1.safetensors")
    assert {q.format for q in found.values()} == {"int4", "nvfp4", "fp8_block"}
    for name, values in np.load(DATA / "format-1.npz").items():
        assert np.array_equal(ws.dequantize(found[name], dtype="f32"), values)


def _without(suffix):
    return lambda tensors, settings: tensors.pop(next(name for name in tensors if name.endswith(suffix)))


def _group(**changes):
    return lambda tensors, settings: settings["config_groups"]["group_0"]["weights"].update(changes)


def _setting(**changes):
    return lambda tensors, settings: settings.update(changes)


@pytest.mark.parametrize(
    "writer, change, message",
    [
        ("int4", _without("_scale"), r"up_proj.weight_scale is missing"),
        ("int4", _without("_packed"), r"up_proj.weight_packed is missing"),
        ("int4_zeros", _without("_zero_point"), r"up_proj.weight_zero_point is missing"),
        ("fp8_rows", _without("_scale"), r"up_proj.weight has no scale"),
        ("nvfp4", _without("global_scale"), r"up_proj.weight_global_scale is missing"),
        ("awq", _without("scales"), r"up_proj.scales is missing"),
        ("gptq", _without("qweight"), r"up_proj.qweight is missing"),
        (
            "int4",
            _group(group_size=64),
            r"up_proj.weight_scale has shape \(136, 5\), but the config's int4 .* \(136, 3\)",
        ),
        ("int4_zeros", _group(symmetric=True), "weight_zero_point is not zero"),
        ("fp8_blocks", _group(block_structure=[64, 128]), r"weight_scale has shape \(2, 2\), .* needs \(3, 2\)"),
        ("awq", _setting(group_size=128), r"up_proj.scales has shape \(5, 136\)"),
        ("gptq", lambda tensors, _: tensors[NAME.replace("weight", "g_idx")].fill_(9), "g_idx does not put 32 columns"),
        ("int4", _group(num_bits=8), "compressed-tensors with int8 weights"),
        ("int4", _group(group_size="many"), "Expected `int | null`, got `str`"),
        ("int4", _setting(transform_config={"config_groups": {}}), "a transform_config"),
        ("int4", _setting(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        ("awq", _setting(version="gemv"), "awq in the layout 'gemv'"),
        ("gptq", _setting(bits=3), "3-bit gptq"),
        ("gptq", _setting(dynamic={"+:.*up_proj": {"bits": 8}}), "8-bit gptq"),
        ("gptq", _setting(quant_method="hqq"), "the quant_method 'hqq'"),
        ("gptq", _setting(quant_method="fp8"), "up_proj.weight is not stored as its config has it"),
    ],
)
def test_a_bad_checkpoint(tmp_path, writer, change, message):
    _, tensors, config, _ = written(tmp_path, compressed_tensors(writer) if writer in PRESETS else integers(writer))
    change(tensors, config["quantization_config"])
    with pytest.raises(ws.ArgumentError, match=message):
        ws.Quantized.load(save(tmp_path / "bad", tensors, config))


def test_a_shard_that_is_cut_short_or_missing(tmp_path):
    folder, *_ = written(tmp_path, integers("awq"))
    file = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][
        NAME.replace("weight", "qweight")
    ]
    (folder / file).write_bytes((folder / file).read_bytes()[:2000])
    with pytest.raises(ws.ArgumentError, match=rf"{file} is not a whole .* before the end of .*up_proj.qweight"):
        ws.Quantized.load(folder)
    (folder / file).unlink()
    with pytest.raises(ws.ArgumentError, match=rf"lists .*up_proj.qweight, but there is no {file}"):
        ws.Quantized.load(folder)
