"""`wavesmith quantize` and `wavesmith dequantize`, judged by transformers and bitsandbytes."""

import math
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch

import wavesmith as ws
from wavesmith.cli import main

transformers = pytest.importorskip("transformers")
SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 128,
}
TOKENS = torch.arange(24).view(1, -1) * 5


def tiny_model(folder, kind="llama", shard_size="1GB", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, initializer_range=0.1, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def load(folder, **options):
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder, device_map="cpu", output_loading_info=True, **options
    )
    assert not found["missing_keys"] and not found["mismatched_keys"]
    return model


def by_bitsandbytes(folder, name="nf4", nested=False, dtype=torch.float32, **settings):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=name,
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_compute_dtype=dtype,
        **settings,
    )
    return load(folder, quantization_config=config)


def in_four_bits(model):
    return {name: module for name, module in model.named_modules() if type(module).__name__ == "Linear4bit"}


@torch.no_grad()
def distance(model, other):
    ours, theirs = model(TOKENS).logits, other(TOKENS).logits
    return float((ours - theirs).norm() / theirs.norm())


def command(*words):
    assert main([*map(str, words), "-q"]) == 0


@pytest.mark.parametrize(
    "kind, name, nested, settings",
    [
        ("llama", "nf4", False, {"tie_word_embeddings": True}),
        ("llama", "nf4", True, {"shard_size": "100KB"}),
        ("gpt2", "fp4", False, {}),
        ("gpt_neox", "nf4", False, {}),
        ("opt", "nf4", False, {"ffn_dim": 128, "word_embed_proj_dim": 32}),
        ("mixtral", "nf4", False, {"num_key_value_heads": 2, "num_local_experts": 2}),
    ],
)
def test_transformers_loads_what_bitsandbytes_would_have_made(tmp_path, kind, name, nested, settings):
    plain = tiny_model(tmp_path / "plain", kind, **settings)
    command("quantize", plain, "-o", tmp_path / "ours", "--format", name, *["--nested"] * nested)
    ours, theirs = load(tmp_path / "ours"), by_bitsandbytes(plain, name, nested)
    assert in_four_bits(ours).keys() == in_four_bits(theirs).keys() != set()
    # Its CPU code rounds 8-bit scales more coarsely than its GPU kernels.
    assert distance(ours, theirs) < (2e-3 if nested else 1e-5)
    command("dequantize", tmp_path / "ours", "-o", tmp_path / "back")
    back = load(tmp_path / "back")
    assert not in_four_bits(back) and distance(back, ours) < 1e-5


@pytest.mark.parametrize(
    "kind, head, settings",
    [("bert", "AutoModelForMaskedLM", {}), ("t5", "AutoModelForSeq2SeqLM", {"d_ff": 128, "decoder_start_token_id": 0})],
)
def test_other_kinds_of_model_have_the_same_layers_in_four_bits(tmp_path, kind, head, settings):
    auto = getattr(transformers, head)
    auto.from_config(transformers.AutoConfig.for_model(kind, **SIZES, **settings)).save_pretrained(tmp_path / "plain")
    command("quantize", tmp_path / "plain", "-o", tmp_path / "ours", "--format", "fp4")
    ours = auto.from_pretrained(tmp_path / "ours", device_map="cpu")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    theirs = auto.from_pretrained(tmp_path / "plain", device_map="cpu", quantization_config=config)
    assert in_four_bits(ours).keys() == in_four_bits(theirs).keys() != set()
    with torch.no_grad():
        torch.testing.assert_close(*(each(TOKENS, labels=TOKENS).logits for each in (ours, theirs)), rtol=0, atol=1e-2)


def test_a_skipped_layer_stays_plain(tmp_path):
    plain = tiny_model(tmp_path / "plain")
    command("quantize", plain, "-o", tmp_path / "ours", "--skip", "down_proj,layers.0")
    kept = {"model.layers.1.mlp.down_proj", *(name for name in in_four_bits(by_bitsandbytes(plain)) if ".0." in name)}
    assert in_four_bits(load(tmp_path / "ours")).keys() == in_four_bits(by_bitsandbytes(plain)).keys() - kept


@pytest.mark.parametrize(
    "kind, name, nested, storage",
    [("llama", "nf4", True, "uint8"), ("llama", "fp4", False, "bfloat16"), ("gpt2", "nf4", False, "uint8")],
)
def test_a_checkpoint_from_bitsandbytes_loads_here(tmp_path, kind, name, nested, storage):
    functional = pytest.importorskip("bitsandbytes.functional")
    theirs = by_bitsandbytes(tiny_model(tmp_path / "plain", kind), name, nested, bnb_4bit_quant_storage=storage)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    found = ws.Quantized.load(tmp_path / "theirs")
    for layer, module in in_four_bits(theirs).items():
        values = functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
        np.testing.assert_array_equal(ws.dequantize(found.pop(f"{layer}.weight")), values)
    assert not found
    command("dequantize", tmp_path / "theirs", "-o", tmp_path / "back")
    assert distance(load(tmp_path / "back"), theirs) < 1e-5


@pytest.mark.full
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_real_models_perplexity(tmp_path, name, nested):
    from huggingface_hub import snapshot_download

    plain = snapshot_download(
        name,
        allow_patterns=["model.safetensors", "*config.json", "tokenizer.json", "merges.txt", "vocab.json"],
        ignore_patterns=["*/*"],
    )
    command("quantize", plain, "-o", tmp_path / "ours", *["--nested"] * nested)
    text = "\n".join(topics[topic] for topic in ("execmodel", "objects", "specialnames"))
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(tmp_path / "ours")(text).input_ids[:2048])

    @torch.no_grad()
    def perplexity(model):
        # Both run in f32, so that only the weights can differ.
        for module in in_four_bits(model).values():
            module.compute_dtype = torch.float32
        model = torch.nn.Module.float(model)
        return math.exp(np.mean([model(row, labels=row).loss.item() for row in tokens.view(-1, 1, 512)]))

    ours, theirs = perplexity(load(tmp_path / "ours")), perplexity(by_bitsandbytes(plain, nested=nested))
    print(f"perplexity {ours:.4f}, by bitsandbytes {theirs:.4f}")
    assert ours == pytest.approx(theirs, rel=1e-3)
