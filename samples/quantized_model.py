"""Quantize a mixture of experts to int4, and generate with it in transformers.

Give it a model's folder, or it makes a tiny random one. It needs `pip install 'wavesmith[models]'`.
"""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import wavesmith as ws
import wavesmith.transformers
from wavesmith.cli import main

with tempfile.TemporaryDirectory() as work:
    plain, quantized = Path(work, "plain"), Path(work, "int4")
    if len(sys.argv) > 1:
        plain = Path(sys.argv[1])
    else:
        sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
        config = Qwen3MoeConfig(vocab_size=100, num_hidden_layers=1, num_experts=4, num_experts_per_tok=2, **sizes)
        AutoModelForCausalLM.from_config(config).save_pretrained(plain)
    if main(["quantize", str(plain), "-o", str(quantized), "--format", "int4", "--quiet"]):
        sys.exit(1)

    name, q = next(iter(ws.Quantized.load(quantized).items()))
    print(f"{name} is {q}")

    wavesmith.transformers.enable()
    model = AutoModelForCausalLM.from_pretrained(quantized, device_map="auto")
    print(model.generate(torch.tensor([[1, 2, 3]], device=model.device), max_new_tokens=8, do_sample=False).tolist())
