"""Hugging Face models under both backends: a tiny Llama by default, and SmolLM2-135M under --full."""

import json
import os
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers

from hosting import fresh_dynamo  # noqa: F401
from wavesmith import bitsandbytes
from wavesmith.bench.comparison import compare, load
from wavesmith.cli import main
from wavesmith.ops.kernel_list import read_kernel_list
from wavesmith.pytorch import report

REAL = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "The capital of France is"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder, words = tmp_path_factory.mktemp("tiny"), [*PROMPT.split(), *map(str, range(59))]
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return str(folder)


def test_compare_reports_agreement_speed_and_what_was_taken(tiny, tmp_path, capsys):
    assert main(["compare", tiny, "--prompt", PROMPT, "--tokens", "2", "--record", str(tmp_path / "k.toml")]) == 0
    printed = capsys.readouterr().out
    for part in ("The outputs agree", "text is the same", "and generate 2", "nodes (100%)", "rsqrt((mean("):
        assert part in printed
    assert {"elementwise", "gemm", "rowwise"} <= {entry.family for entry in read_kernel_list(tmp_path / "k.toml")}


def test_compare_fails_when_the_outputs_differ(tiny, capsys, monkeypatch):
    monkeypatch.setitem(bitsandbytes.ops.BY_NAME, "gemm_4bit", lambda device, x, *rest, **named: x * 0)
    assert main(["compare", tiny, "--nf4", "--tokens", "1"]) == 1
    assert "DO NOT AGREE" in capsys.readouterr().out


def test_compare_runs_nf4_through_the_bitsandbytes_backend(tiny, capsys):
    assert main(["compare", tiny, "--nf4", "--prompt", PROMPT, "--tokens", "3", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["agrees"] and found["texts"][0] == found["texts"][1] and "21  gemm_4bit" in found["taken"]


@pytest.mark.parametrize(
    "arguments, message", [(["--prompt", ""], "has 0 tokens"), (["--tokens", "9999"], "takes 1 to 2048")]
)
def test_compare_refuses_what_the_model_cannot_take(tiny, capsys, arguments, message):
    assert main(["compare", tiny, *arguments]) == 1
    assert message in capsys.readouterr().err


def test_compare_names_a_folder_that_holds_no_model(tmp_path, capsys):
    assert main(["compare", str(tmp_path)]) == 1
    assert f"cannot load {tmp_path}" in capsys.readouterr().err


@pytest.mark.full
@pytest.mark.parametrize("flags", [[], ["--nf4"]])
def test_a_recorded_model_is_served_on_another_chip_with_no_compiler(tiny, tmp_path, flags):
    listed, bundle = str(tmp_path / "kernels.toml"), str(tmp_path / "kernels.wsb")
    command = ["compare", tiny, "--dtype", "bf16", "--tokens", "2", *flags]
    subprocess.run([sys.executable, "-m", "wavesmith", *command, "--record", listed], check=True, timeout=900)
    assert main(["compile", listed, "-q", "-j", "1", "--target", "gfx1201", "-o", bundle]) == 0
    program = (
        "import sys, wavesmith as ws, wavesmith.cli, wavesmith.compiler.iree as iree;"
        "iree.find_compiler = lambda: None; ws.serve(sys.argv[1]); sys.exit(wavesmith.cli.main(sys.argv[2:]))"
    )
    served = [sys.executable, "-c", program, bundle, *command, "--device", "sim:gfx1201"]
    environment = {**os.environ, "WAVESMITH_CACHE": str(tmp_path / "empty")}
    printed = subprocess.check_output(served, env=environment, text=True, timeout=900)
    assert "The outputs agree" in printed and "is not installed" not in printed


@pytest.mark.full
def test_a_llamas_training_step_gives_eagers_gradients(tiny):
    model, tokens = load(tiny, "f32", "cpu", nf4=False)[0].train(), torch.randint(64, (2, 9))
    found, expected = (
        torch.autograd.grad(each(tokens, labels=tokens, use_cache=False).loss, list(model.parameters()))
        for each in (torch.compile(model, backend="wavesmith"), model)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    assert report().graphs == 2 and report().ours >= 0.9 * report().candidates > 50


@pytest.mark.full
def test_a_real_model_gives_eagers_logits_and_text():
    found = compare(REAL, PROMPT, 12, "f32", "cpu", nf4=False, matmul="always")
    print(found.error, found.texts, found.seconds, found.taken, sep="\n")
    assert found.error < 1e-5 and found.texts[0] == found.texts[1]
    assert report().ours >= 0.9 * report().candidates > 500


@pytest.mark.full
def test_a_real_model_in_nf4_gives_bitsandbytes_text():
    found = compare(REAL, PROMPT, 12, "f32", "cpu", nf4=True, matmul="always")
    print(found.error, found.texts, found.seconds, found.taken, sep="\n")
    assert found.agrees and found.texts[0] == found.texts[1] and f"{30 * 7 * 12}  gemm_4bit" in found.taken


@pytest.mark.full
@pytest.mark.parametrize("device", ["sim:gfx942", "sim:gfx1201"])
@torch.no_grad()
def test_a_real_nf4_layer_is_right_in_the_simulator(device):
    """Its products go through the bitsandbytes backend, and its pointwise ops through torch.compile."""
    model, tokenizer = load(REAL, "bf16", "cpu", nf4=True)
    layer, seen = model.model.layers[3], []
    hook = layer.register_forward_hook(lambda _, *call: seen.extend(call), with_kwargs=True)
    model(**tokenizer(PROMPT, return_tensors="pt"), use_cache=False)
    hook.remove()
    (x,), named, expected = seen
    bitsandbytes.calls.clear()
    bitsandbytes.enable(device)
    try:
        found = torch.compile(layer, backend="wavesmith", options={"device": device})(x, **named)
    finally:
        bitsandbytes.disable()
    # Measured on what the layer adds: its input passes straight through, and would hide an error.
    error = (found.float() - expected.float()).norm() / (expected.float() - x.float()).norm()
    print(float(error), report())
    assert error < 0.03 and bitsandbytes.calls["gemm_4bit"] == 7 and report().ours == report().candidates > 0
