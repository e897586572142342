"""attn_implementation="wavesmith" gives what transformers' eager attention does."""

import logging
import subprocess
import sys

import pytest
import torch

from building import ROOT
from quantize.tiny_models import tiny_model, transformers
from wavesmith import transformers as ours
from wavesmith.errors import ArgumentError

TOKENS = torch.tensor([[0, 0, 0, 5, 9, 2, 7], [3, 8, 4, 6, 1, 9, 5]])
PADDED = {"input_ids": TOKENS, "attention_mask": (TOKENS > 0).long()}
GREEDY = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
MODELS = {
    "LlamaForCausalLM": {},
    "Gemma2ForCausalLM": {"attn_logit_softcapping": 0.01, "sliding_window": 3},
    "GptOssForCausalLM": {"sliding_window": 3},
}


@pytest.fixture(autouse=True)
def enabled():
    ours.enable()
    yield
    ours.disable()


def pair(source, **options):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return [load(source, attn_implementation=name, dtype=torch.float32, **options) for name in ("wavesmith", "eager")]


@pytest.mark.parametrize("name", MODELS)
def test_padded_batches_and_both_caches(tmp_path, name):
    models = pair(tiny_model(tmp_path, name, **MODELS[name]))
    for inputs in (PADDED, {"input_ids": TOKENS[1:]}):
        for cache in ("dynamic", "static"):
            with torch.profiler.profile() as profile:
                found, wanted = (
                    each.generate(**inputs, **GREEDY, cache_implementation=cache).logits for each in models
                )
            torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-4)
            assert any(event.name.startswith("wavesmith::scaled") for event in profile.events())


@pytest.mark.parametrize("name", MODELS)
def test_training_takes_pytorchs_and_says_so_once(tmp_path, monkeypatch, name):
    said, models = [], pair(tiny_model(tmp_path, name, **MODELS[name]))
    logging.Logger.warning_once.cache_clear()
    monkeypatch.setattr(ours.attention._logger, "warning", said.append)
    for model in models:
        model(TOKENS[1:], labels=TOKENS[1:]).loss.backward()
    torch.testing.assert_close(*([each.grad for each in model.parameters()] for model in models), atol=1e-5, rtol=1e-4)
    assert len(said) == 1 and "PyTorch's" in said[0]


def test_it_compiles_whole(tmp_path):
    model, eager = pair(tiny_model(tmp_path))
    with torch.no_grad():
        found = torch.compile(model, backend="aot_eager", fullgraph=True)(**PADDED).logits
        torch.testing.assert_close(found[1], eager(**PADDED).logits[1], atol=1e-5, rtol=1e-4)


def test_a_model_with_attention_of_its_own_is_refused():
    config = transformers.BloomConfig(
        hidden_size=32, n_layer=1, n_head=2, vocab_size=16, attn_implementation="wavesmith"
    )
    with pytest.raises(ArgumentError, match="attention of its own"):
        transformers.BloomForCausalLM(config)(TOKENS)


@pytest.mark.full
def test_a_real_model_generates_the_same_tokens():
    name = "HuggingFaceTB/SmolLM2-135M"
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The three laws of motion are", return_tensors="pt")
    found, wanted = (model.generate(**prompt, max_new_tokens=48, do_sample=False) for model in pair(name))
    assert torch.equal(found, wanted)


@pytest.mark.full
def test_the_sample_runs_a_whole_model_as_gfx_code():
    finished = subprocess.run(
        [sys.executable, ROOT / "samples/tiny_llama.py"], capture_output=True, text=True, timeout=600
    )
    assert finished.returncode == 0 and "the same tokens" in finished.stdout, finished.stderr
