"""Generate from a tiny int4 Llama whose every product, norm and attention runs as gfx1201 code in the simulator.

Its weights are random, so its tokens mean nothing. They are checked against PyTorch's. It needs transformers.
"""

import sys

import torch
import transformers

import wavesmith as ws

DEVICE = sys.argv[1] if len(sys.argv) > 1 else "sim:gfx1201"
HEADS, KV_HEADS, SIZE, PAGE, PROMPT, NEW_TOKENS = 4, 2, 32, 4, [3, 1, 4, 1, 5], 4

torch.manual_seed(0)
sizes = {"hidden_size": HEADS * SIZE, "intermediate_size": 256, "vocab_size": 64, "num_hidden_layers": 2}
config = transformers.LlamaConfig(
    **sizes, num_attention_heads=HEADS, num_key_value_heads=KV_HEADS, initializer_range=0.2
)
model = transformers.LlamaForCausalLM(config).half().requires_grad_(False)
weights = {}
for module in (each for each in model.modules() if isinstance(each, torch.nn.Linear)):
    weights[module] = ws.quantize(module.weight, "int4")
    module.weight.copy_(ws.dequantize(weights[module]))

# One sequence's keys and values, in pages that are not in order.
table = torch.tensor([[2, 0, 1]], dtype=torch.int32)
caches = torch.full((config.num_hidden_layers, 2, table.numel(), KV_HEADS, PAGE, SIZE), torch.nan).half()
rotate = ws.elementwise("x * cos + turned * sin")


def linear(x, module, epilogue=None, **operands):
    return ws.linear(x, weights[module], epilogue=epilogue, operands=operands, device=DEVICE)


def norm(x, module):
    return ws.rms_norm(x, module.weight, eps=config.rms_norm_eps, device=DEVICE)


def attend(x, own, cache, positions):
    q, k, v = (linear(x, each).view(len(x), -1, SIZE) for each in (own.q_proj, own.k_proj, own.v_proj))
    cos, sin = (each.transpose(0, 1) for each in model.model.rotary_emb(x, positions[None]))
    turned = (torch.cat([-each[..., SIZE // 2 :], each[..., : SIZE // 2]], -1) for each in (q, k))
    q, k = (rotate(each, cos, other, sin, device=DEVICE) for each, other in zip((q, k), turned, strict=True))
    for pages, new in zip(cache, (k, v), strict=True):
        pages[table[0, positions // PAGE], :, positions % PAGE] = new
    found = ws.paged_attention(q.transpose(0, 1)[None], *cache, table, positions[-1:] + 1, device=DEVICE)
    return found[0].transpose(0, 1).reshape(x.shape)


def next_token(tokens, known):
    x = model.model.embed_tokens.weight[tokens[known:]]
    for layer, cache in zip(model.model.layers, caches, strict=True):
        attended = attend(norm(x, layer.input_layernorm), layer.self_attn, cache, torch.arange(known, len(tokens)))
        x = linear(attended, layer.self_attn.o_proj, "product + rest", rest=x)
        normed, mlp = norm(x, layer.post_attention_layernorm), layer.mlp
        gated = linear(normed, mlp.gate_proj, "silu(product) * up", up=linear(normed, mlp.up_proj))
        x = linear(gated, mlp.down_proj, "product + rest", rest=x)
    return int(linear(norm(x[-1:], model.model.norm), model.lm_head).argmax())


tokens = [*PROMPT, next_token(PROMPT, 0)]
while len(tokens) < len(PROMPT) + NEW_TOKENS:
    tokens.append(next_token(tokens, len(tokens) - 1))
wanted = model(torch.tensor([tokens[:-1]])).logits[0, len(PROMPT) - 1 :].argmax(-1).tolist()
if tokens[len(PROMPT) :] != wanted:
    sys.exit(f"{DEVICE} gave {tokens[len(PROMPT) :]}, but PyTorch gives {wanted}")
print(f"{DEVICE} and PyTorch give the same tokens: {wanted}")
