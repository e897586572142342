"""transformers loads quantized checkpoints onto our kernels, and gives the results of their dequantized models."""

import json
import subprocess
import sys
import zlib

import pytest
import torch

import wavesmith as ws
from checkpoints.publishing import block_fp8, compressed_tensors, gpt_oss, integers, publish
from quantize.tiny_models import TOKENS, tiny_model, transformers
from wavesmith import transformers as ours
from wavesmith.cli import main
from wavesmith.transformers.layers import QuantizedLinear

LLAMA, QWEN, MIXTRAL, GPT_OSS = "LlamaForCausalLM", "Qwen3MoeForCausalLM", "MixtralForCausalLM", "GptOssForCausalLM"


def _order(seed_of):
    return lambda name, k: torch.randperm(
        k, generator=torch.Generator().manual_seed(zlib.crc32(seed_of(name).encode()))
    )


WRITERS = {
    "awq": lambda: integers("awq"),
    "gptq": lambda: integers("gptq", _order(lambda name: name.replace(".w3.", ".w1."))),
    "gptq_apart": lambda: integers("gptq", _order(str)),
    "fp8": block_fp8,
    "gpt_oss": gpt_oss,
}


@pytest.fixture(autouse=True)
def enabled():
    ours.enable()
    yield
    ours.disable()


def load(folder, **options):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values()), info
    return model


def pair(tmp_path, architecture, scheme):
    """The folders of a quantized model and of its dequantized copy."""
    plain, writer = (
        tiny_model(tmp_path / "plain", architecture),
        WRITERS[scheme]() if scheme in WRITERS else compressed_tensors(scheme),
    )
    options = {"pattern": r"experts\.\w+_proj$"} if scheme == "gpt_oss" else {}
    return publish(plain, tmp_path / "quantized", writer, **options), plain


def assert_close(found, wanted, tolerance=1e-4):
    assert (found - wanted).abs().max() <= tolerance * wanted.abs().max()


def assert_is_all_ours(model):
    assert not [name for name, each in model.named_parameters() if name.endswith(("_proj", "up_proj.weight"))]


@pytest.mark.parametrize(
    "architecture, scheme",
    [
        (LLAMA, "awq"),
        (QWEN, "int4_zeros"),
        (MIXTRAL, "gptq"),
        (GPT_OSS, "gpt_oss"),
        *(
            pytest.param(QWEN, each, marks=pytest.mark.full)
            for each in ("fp8", "fp8_tensor", "fp8_blocks", "mxfp4", "nvfp4", "gptq_apart")
        ),
    ],
)
def test_logits_and_text(tmp_path, architecture, scheme):
    model, plain = map(load, pair(tmp_path, architecture, scheme))
    assert_is_all_ours(model)
    with torch.no_grad():  # compressed-tensors decodes its 4-bit floats to bf16
        assert_close(model(TOKENS).logits, plain(TOKENS).logits, 1e-2 if scheme == "nvfp4" else 1e-4)
    assert scheme == "nvfp4" or torch.equal(
        *(each.generate(TOKENS, max_new_tokens=4, do_sample=False) for each in (model, plain))
    )


@pytest.mark.parametrize(
    "architecture, scheme", [(QWEN, "int4_zeros"), pytest.param(GPT_OSS, "gpt_oss", marks=pytest.mark.full)]
)
def test_lora_gets_the_gradients_of_the_dequantized_model(tmp_path, architecture, scheme):
    peft, gradients = pytest.importorskip("peft"), []
    for folder in pair(tmp_path, architecture, scheme):
        model = load(folder)
        torch.manual_seed(0)
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        )
        model(TOKENS, labels=TOKENS).loss.backward()
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]))
    assert_close(*gradients, 1e-3)


def test_a_device_map_with_layers_on_disk(tmp_path):
    quantized, plain = pair(tmp_path, QWEN, "int4_zeros")
    places = {
        "model.layers.1": "disk",
        **dict.fromkeys(["model.layers.0", "model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"),
    }
    with torch.no_grad():
        assert_close(
            load(quantized, device_map=places, offload_folder=tmp_path / "disk")(TOKENS).logits,
            load(plain)(TOKENS).logits,
        )


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("wavesmith", marks=pytest.mark.full)])
def test_the_whole_model_compiles_as_one_graph(tmp_path, backend):
    model = load(pair(tmp_path, QWEN, "int4_zeros")[0])
    with torch.no_grad():
        assert_close(torch.compile(model, backend=backend, fullgraph=True)(TOKENS).logits, model(TOKENS).logits)


def test_plain_experts_take_our_kernels_by_name(tmp_path):
    folder = tiny_model(tmp_path, GPT_OSS)
    with torch.no_grad():
        assert_close(*(load(folder, experts_implementation=name)(TOKENS).logits for name in ("wavesmith", "eager")))


def test_weights_that_do_not_fit_the_config(tmp_path):
    folder, _ = pair(tmp_path, QWEN, "awq")
    with pytest.raises(ws.ArgumentError, match=r"experts.0.\w+_proj.weight is \(\d+, \d+\), but the config's Qwen3Moe"):
        load(folder, moe_intermediate_size=64)
    with pytest.raises(ws.ArgumentError, match=r"\w_proj.weight is \(64, 64\), but the config's"):
        load(folder, num_key_value_heads=1)


@pytest.mark.parametrize(
    "architecture, format",
    [
        (QWEN, "int4"),
        (LLAMA, "fp8_block"),
        *(
            pytest.param(*each, marks=pytest.mark.full)
            for each in (
                (GPT_OSS, "int4"),
                (MIXTRAL, "fp8_block"),
                ("Llama4ForCausalLM", "int4"),
                ("GPT2LMHeadModel", "int4"),
                (LLAMA, "mxfp8"),
            )
        ),
    ],
)
def test_what_the_command_writes(tmp_path, architecture, format):
    source, quantized, restored = (
        tiny_model(tmp_path / "plain", architecture),
        tmp_path / "quantized",
        tmp_path / "restored",
    )
    main(["quantize", str(source), "-o", str(quantized), "-f", format, "-q"])
    main(["dequantize", str(quantized), "-o", str(restored), "-q"])
    model, plain, original = map(load, (quantized, restored, source))
    assert any(isinstance(each, QuantizedLinear) for each in model.modules())
    assert_is_all_ours(model)
    with torch.no_grad():
        assert_close(model(TOKENS).logits, wanted := plain(TOKENS).logits)
        assert 0 < (wanted - original(TOKENS).logits).norm() < 0.3 * wanted.norm()
        if (architecture, format) in ((QWEN, "int4"), (LLAMA, "fp8_block")):
            ours.disable()
            theirs = transformers.AutoModelForCausalLM.from_pretrained(quantized)
            assert type(theirs.hf_quantizer).__name__ == "CompressedTensorsHfQuantizer"
            assert_close(theirs(TOKENS).logits, wanted)


@pytest.mark.full
def test_it_needs_no_other_quantization_package(tmp_path):
    program = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["compressed_tensors", "bitsandbytes", "triton"]))
        import torch, transformers, wavesmith.transformers
        wavesmith.transformers.enable()
        model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
        print(model.generate(torch.tensor([[5]]), max_new_tokens=2).tolist())
    """
    quantized, plain = pair(tmp_path, QWEN, "int4")
    printed = subprocess.run([sys.executable, "-c", program, quantized], capture_output=True, text=True, timeout=300)
    assert json.loads(printed.stdout) == load(plain).generate(torch.tensor([[5]]), max_new_tokens=2).tolist(), (
        printed.stderr
    )


@pytest.mark.full
def test_loading_takes_the_checkpoints_memory_and_one_layer(tmp_path):
    program = """if True:
        import re, sys, transformers, wavesmith.transformers
        def status(key):
            return 1024 * int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
        wavesmith.transformers.enable()
        transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
        before = status("VmRSS")
        model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[2])
        print(status("VmHWM") - before)
    """
    sizes = {
        "hidden_size": 1024,
        "moe_intermediate_size": 512,
        "num_experts": 16,
        "num_hidden_layers": 8,
        "vocab_size": 100,
    }
    config = transformers.Qwen3MoeConfig(**sizes, num_attention_heads=8, dtype="bfloat16")
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "large")
    large = publish(tmp_path / "large", tmp_path / "large_awq", integers("awq"))
    command = [sys.executable, "-c", program, pair(tmp_path, QWEN, "awq")[0], large]
    peak, size = (
        int(subprocess.check_output(command, timeout=300)),
        sum(each.stat().st_size for each in large.iterdir()),
    )
    print(f"loading took {peak / 1e6:.0f} MB for a checkpoint of {size / 1e6:.0f} MB")
    assert peak < size * (1 + 1 / sizes["num_hidden_layers"])
