"""Model folders as people have them, judged by transformers and bitsandbytes."""

import json
import math
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import wavesmith as ws
import wavesmith.transformers
from quantize.tiny_models import (
    VIT_GPT2,
    by_bitsandbytes,
    command,
    distance,
    edit_config,
    in_four_bits,
    load,
    tiny_model,
    transformers,
)
from wavesmith.cli import main

AUTO = "AutoModelForCausalLM"


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def assert_as_bitsandbytes(plain, ours, name=AUTO):
    ours, theirs = load(ours, name), by_bitsandbytes(plain, name)
    assert in_four_bits(ours).keys() == in_four_bits(theirs).keys() != set() and distance(ours, theirs) < 1e-4


@pytest.mark.parametrize(
    "architectures",
    [None, [], ["DistilBertModel", "DistilBertForMaskedLM"], ["DistilBertForMaskedLM", "DistilBertWithATypo"], ["Old"]],
    ids=str,
)
def test_a_config_may_name_no_class_or_several(tmp_path, architectures):
    plain = tiny_model(tmp_path / "plain", "DistilBertForMaskedLM")
    edit_config(plain, architectures=architectures)
    command("quantize", plain, "-o", tmp_path / "ours")
    assert_as_bitsandbytes(plain, tmp_path / "ours", "AutoModelForMaskedLM")


def test_keys_may_lack_the_base_models_prefix(tmp_path):
    plain = tiny_model(tmp_path / "plain", "GPT2LMHeadModel")
    edit_tensors(plain, lambda tensors: {key.removeprefix("transformer."): value for key, value in tensors.items()})
    command("quantize", plain, "-o", tmp_path / "ours", "--skip", "h.1")
    wanted = {name for name in in_four_bits(by_bitsandbytes(plain, AUTO)) if ".h.0." in name}
    assert in_four_bits(load(tmp_path / "ours", AUTO)).keys() == wanted


@pytest.mark.parametrize("name", ["AutoModel", "AutoModelForSequenceClassification"])
def test_another_class_can_load_the_result(tmp_path, name):
    command("quantize", tiny_model(tmp_path / "plain"), "-o", tmp_path / "ours", "--skip", "layers.1,self_attn")
    found = {layer.removeprefix("model.") for layer in in_four_bits(load(tmp_path / "ours", name, may_lack="score"))}
    assert found == {f"layers.0.mlp.{each}_proj" for each in ("gate", "up", "down")}


def test_a_skipped_name_that_ends_another_is_skipped_alone(tmp_path):
    """The model has both `classifier` and `pre_classifier`."""
    name = "DistilBertForSequenceClassification"
    command("quantize", tiny_model(tmp_path / "plain", name), "-o", tmp_path / "ours", "--skip", "classifier,layer")
    assert in_four_bits(load(tmp_path / "ours", name)).keys() == {"pre_classifier"}


@pytest.mark.parametrize(
    "name, stored, declared",
    [
        ("OPTForCausalLM", torch.float32, "bfloat16"),
        ("OPTForCausalLM", torch.float16, "float32"),
        ("OPTForCausalLM", torch.bfloat16, None),
        ("T5ForConditionalGeneration", torch.float16, "float16"),  # it runs one layer in f32
    ],
)
def test_what_stays_plain_has_the_type_that_the_model_runs_it_in(tmp_path, name, stored, declared):
    plain = tiny_model(tmp_path / "plain", name, stored)
    edit_config(plain, dtype=declared)
    command("quantize", plain, "-o", tmp_path / "ours")
    ours, theirs = load(tmp_path / "ours", name), by_bitsandbytes(plain, name)
    found, wanted = ({key: value.dtype for key, value in each.named_parameters()} for each in (ours, theirs))
    assert found == wanted and distance(ours, theirs) < 0.05


def test_a_model_with_no_layer_for_four_bits_says_so(tmp_path, capsys):
    plain = tiny_model(tmp_path / "plain", "FalconForCausalLM")
    command("quantize", plain, "-o", tmp_path / "ours")
    assert "works in 4 bits, so none changed" in capsys.readouterr().err
    command("quantize", plain, "-o", tmp_path / "ours", "-f", "mxfp4")
    assert len(ws.Quantized.load(tmp_path / "ours")) == 8


def test_a_config_from_windows_that_names_its_weights(tmp_path):
    plain = tiny_model(tmp_path / "plain")
    theirs, path = by_bitsandbytes(plain), plain / "config.json"
    (plain / "model.safetensors").rename(plain / "best.safetensors")
    save_file({"stale": torch.ones(2, 2)}, plain / "model.safetensors")
    config = json.loads(path.read_text()) | {"transformers_weights": "best.safetensors", "note": "café"}
    path.write_text(json.dumps(config, indent=2, ensure_ascii=False), encoding="utf-8-sig", newline="\r\n")
    command("quantize", plain, "-o", tmp_path / "ours")
    ours = load(tmp_path / "ours")
    assert ours.config.note == "café" and distance(ours, theirs) < 1e-4


OWN_CODE = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model", AUTO: "own.Model"}}
REFUSALS = {
    "does not know the model_type 'own'": lambda folder: edit_config(folder, model_type="own", **OWN_CODE),
    "does not know the model_type None": lambda folder: (folder / "config.json").write_text("{}"),
    "in its own code, which wavesmith never runs": lambda folder: edit_config(folder, architectures=["M"], **OWN_CODE),
    "cannot build the model": lambda folder: edit_config(folder, hidden_act="none such"),
    "but the config's LlamaForCausalLM needs": lambda folder: edit_config(folder, intermediate_size=96),
    "has no tensor for model.layers.2.": lambda folder: edit_config(folder, num_hidden_layers=3),
    "is quantized already": lambda folder: edit_config(folder, text_config={"quantization_config": {"bits": 4}}),
    "no f32, f16 or bf16 weight": lambda folder: edit_tensors(folder, lambda t: {k: t[k].double() for k in t}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_model_that_would_not_load_is_refused(tmp_path, capsys, message):
    plain = tiny_model(tmp_path / "plain")
    (plain / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    REFUSALS[message](plain)
    capsys.readouterr()
    assert main(["quantize", str(plain), "-o", str(tmp_path / "ours")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and list(tmp_path.iterdir()) == [plain]


def test_a_known_class_is_taken_without_the_folders_code_or_kernels(tmp_path):
    plain = tiny_model(tmp_path / "plain", "DistilBertForMaskedLM")
    (plain / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(plain, attn_implementation="own/kernels", **OWN_CODE)
    command("quantize", plain, "-o", tmp_path / "ours")
    assert in_four_bits(load(tmp_path / "ours", "DistilBertForMaskedLM", attn_implementation="eager"))
    assert not (tmp_path / "ran").exists()


def test_without_transformers_a_folder_is_refused_and_a_file_is_not(tmp_path, capsys, monkeypatch):
    plain = tiny_model(tmp_path / "plain")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["quantize", str(plain), "-o", str(tmp_path / "ours")]) == 1
    assert "transformers is not installed" in capsys.readouterr().err
    command("quantize", plain / "model.safetensors", "-o", tmp_path / "q.safetensors")
    assert ws.Quantized.load(tmp_path / "q.safetensors").keys() == {
        key for key in load_file(plain / "model.safetensors") if key.endswith("_proj.weight")
    }


@pytest.mark.parametrize(
    "name, settings, format, nested, storage",
    [
        ("LlamaForCausalLM", {}, "nf4", True, "uint8"),
        ("LlamaForCausalLM", {}, "fp4", False, "bfloat16"),
        ("GPT2LMHeadModel", {}, "nf4", False, "uint8"),
        ("VisionEncoderDecoderModel", VIT_GPT2, "nf4", False, "uint8"),
        ("LlavaForConditionalGeneration", {}, "nf4", False, "uint8"),
    ],
)
def test_a_checkpoint_from_bitsandbytes_loads_here(tmp_path, name, settings, format, nested, storage):
    functional = pytest.importorskip("bitsandbytes.functional")
    plain = tiny_model(tmp_path / "plain", name, **settings)
    theirs = by_bitsandbytes(plain, name, format, nested, bnb_4bit_quant_storage=storage)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    weights = [module.weight for module in in_four_bits(theirs).values()]
    values = [functional.dequantize_4bit(weight.data, weight.quant_state).numpy() for weight in weights]
    found = [ws.dequantize(q) for q in ws.Quantized.load(tmp_path / "theirs").values()]
    assert sorted((each + 0).tobytes() for each in found) == sorted((each + 0).tobytes() for each in values)
    command("dequantize", tmp_path / "theirs", "-o", tmp_path / "back")
    assert distance(load(tmp_path / "back", name), theirs) < 1e-5


@pytest.mark.parametrize("model_type", ["vision-encoder-decoder", "unknown"])
def test_layers_that_were_quantized_as_they_lay_come_back_so(tmp_path, model_type):
    """Some files have Conv1D weights that were not transposed, square ones among them."""
    plain = tiny_model(tmp_path / "plain", "VisionEncoderDecoderModel", **VIT_GPT2)
    (tmp_path / "ours").mkdir()
    command("quantize", plain / "model.safetensors", "-o", tmp_path / "ours" / "model.safetensors")
    (tmp_path / "ours" / "config.json").write_bytes((plain / "config.json").read_bytes())
    edit_config(tmp_path / "ours", model_type=model_type)
    command("dequantize", tmp_path / "ours", "-o", tmp_path / "back")
    back = load_file(tmp_path / "back" / "model.safetensors")
    for key, weight in load_file(plain / "model.safetensors").items():
        assert torch.dist(back[key], weight) <= 0.12 * weight.norm(), key


def real_model(name):
    from huggingface_hub import snapshot_download

    files = ["model.safetensors", "*config.json", "tokenizer.json", "merges.txt", "vocab.json"]
    return snapshot_download(name, allow_patterns=files, ignore_patterns=["*/*"])


def perplexity_of(model, tokenizer):
    text = "\n".join(topics[topic] for topic in ("execmodel", "objects", "specialnames"))
    tokens = torch.tensor(tokenizer(text).input_ids[:2048])
    with torch.no_grad():
        return math.exp(np.mean([model(row, labels=row).loss.item() for row in tokens.view(-1, 1, 512)]))


@pytest.mark.full
@pytest.mark.parametrize("format", ["int4", "fp8_block"])
def test_a_real_model_on_our_kernels_has_its_dequantized_perplexity(tmp_path, format):
    plain = real_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    command("quantize", plain, "-o", tmp_path / "ours", "-f", format)
    command("dequantize", tmp_path / "ours", "-o", tmp_path / "back", "--dtype", "f32")
    tokenizer, loading = (
        transformers.AutoTokenizer.from_pretrained(plain),
        transformers.AutoModelForCausalLM.from_pretrained,
    )
    wavesmith.transformers.enable()
    models = [loading(folder, dtype=torch.float32) for folder in (tmp_path / "ours", tmp_path / "back", plain)]
    wavesmith.transformers.disable()
    ours, dequantized, original = (perplexity_of(model, tokenizer) for model in models)
    question = tokenizer.apply_chat_template(
        [{"role": "user", "content": "What is the capital of France?"}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = tokenizer.decode(
        models[0].generate(**question, max_new_tokens=16, do_sample=False)[0, question.input_ids.shape[1] :]
    )
    print(f"perplexity {ours:.4f}, dequantized {dequantized:.4f}, unquantized {original:.4f}; {answer!r}")
    assert ours == pytest.approx(dequantized, rel=5e-3) and "Paris" in answer


@pytest.mark.full
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_real_models_perplexity(tmp_path, name, nested):
    plain = real_model(name)
    command("quantize", plain, "-o", tmp_path / "ours", *["--nested"] * nested)

    def perplexity(model):
        # Both run in f32, so that only the weights can differ.
        for module in in_four_bits(model).values():
            module.compute_dtype = torch.float32
        return perplexity_of(
            torch.nn.Module.float(model), transformers.AutoTokenizer.from_pretrained(tmp_path / "ours")
        )

    ours, theirs = perplexity(load(tmp_path / "ours", AUTO)), perplexity(by_bitsandbytes(plain, AUTO, nested=nested))
    print(f"perplexity {ours:.4f}, by bitsandbytes {theirs:.4f}")
    assert ours == pytest.approx(theirs, rel=1e-3)
