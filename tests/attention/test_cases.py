"""Attention beside PyTorch's, at its edges, and with bad input."""

import math

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

import wavesmith as ws
from attention.support import by_token, randoms, sdpa


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.full)])
@pytest.mark.parametrize("queries", [3, 70])
def test_the_error_is_at_most_twice_pytorchs(place, dtype, queries):
    q, k, v = randoms(dtype, queries=queries, keys=300)
    for size in (1, 2, 5, 40):  # at 40, scores are in the thousands
        arrays = q * size, k * size, v
        exact = sdpa(*arrays)
        ours, theirs = (each - exact for each in (place.run(ws.attention, *arrays), sdpa(*arrays, dtype)))
        assert ours.abs().max() <= 2 * theirs.abs().max() and ours.norm() <= 2 * theirs.norm(), size


@pytest.mark.parametrize("queries", [3, 70])
def test_any_scale_and_huge_scores(place, queries):
    q, k, v = randoms(torch.bfloat16, queries=queries)
    for size, scale in ((1, -0.3), (1, 0.0), (1, 4.0), (2.0**30, 0.37)):
        exact = ((q.double() * size) @ k.double().repeat_interleave(2, 1).mT * scale).softmax(-1)
        exact = exact @ v.double().repeat_interleave(2, 1)
        torch.testing.assert_close(
            place.run(ws.attention, q * size, k, v, scale=scale).double(), exact, atol=0.02, rtol=0.01
        )


@pytest.mark.parametrize("queries", [3, 70])
def test_a_nan_query_spoils_only_its_row(place, queries):
    q, k, v = randoms(torch.bfloat16, queries=queries)
    q[0, 1, 2, 5] = math.nan
    assert torch.equal(place.run(ws.attention, q, k, v).isnan(), sdpa(q, k, v).isnan())


def test_any_view_gives_the_same_bits(place):
    q, k, v = randoms(torch.bfloat16, kv_heads=1, batch=2)
    k = k[:1].expand_as(k)
    wanted = place.run(ws.attention, q, k.contiguous(), v)
    shifted = torch.cat([v[..., :1], v], -1)[..., 1:]
    for views in ((by_token(q), k, shifted), (q.mT.contiguous().mT, k, v.repeat_interleave(2, -1)[..., ::2])):
        assert torch.equal(place.run(ws.attention, *views), wanted)
    out = place.put(by_token(torch.zeros_like(q)))
    assert place.call(ws.attention, *map(place.put, (q, k, v)), out=out) is out and torch.equal(out.cpu(), wanted)


def test_empty_axes(place):
    for sizes in ({"batch": 0}, {"queries": 0}, {"keys": 0}, {"keys": 0, "queries": 1}):
        q, k, v = randoms(torch.bfloat16, **sizes)
        assert torch.equal(place.run(ws.attention, q, k, v), torch.zeros_like(q))


def test_options_mean_what_they_do_in_pytorch():
    q, k, v = randoms(torch.float32, queries=40, keys=90)
    behind = torch.arange(50, 90)[:, None] - torch.arange(90)
    bias, hidden = torch.randn(4, 40, 90), torch.rand(40, 90) < 0.5
    hidden[7], bias[:, 9] = False, torch.finfo(torch.float32).min
    cases = [
        ({"causal": True}, behind >= 0),
        ({"causal": True, "window": 9}, (behind >= 0) & (behind < 9)),
        ({"window": 9}, behind.abs() < 9),
        ({"mask": hidden}, hidden),
        ({"mask": bias}, bias.double()),
        ({"lengths": torch.tensor([33])}, (torch.arange(90) < 33)[None]),
    ]
    for options, mask in cases:
        torch.testing.assert_close(ws.attention(q, k, v, **options), sdpa(q, k, v, attn_mask=mask).float())
    assert not ws.attention(q, k, v, mask=hidden)[:, :, 7].any()


@pytest.mark.filterwarnings("ignore")
def test_a_score_is_flex_attentions():
    q, k, v = randoms(torch.float32, batch=2)

    def changed(score, batch, head, q_idx, kv_idx):
        return 2 * torch.tanh(score / 2) + (q_idx - kv_idx) * (head + batch) / 64

    found = ws.attention(q, k, v, softcap=2, score="score + (q_idx - kv_idx) * (head + batch) / 64", return_lse=True)
    torch.testing.assert_close(found, flex_attention(q, k, v, changed, enable_gqa=True, return_lse=True))


def test_a_sink_is_one_more_key_whose_value_is_zero():
    (q, k, v), sinks = randoms(torch.float32), torch.tensor([-math.inf, 0, 5, 900])
    k, v = (torch.nn.functional.pad(each, (0, 0, 0, 1)) for each in (k, v))
    bias = torch.cat([torch.zeros(4, 1, 135), sinks[:, None, None]], -1).double()
    torch.testing.assert_close(
        ws.attention(q, k[:, :, :-1], v[:, :, :-1], sinks=sinks), sdpa(q, k, v, attn_mask=bias).float()
    )


def test_packed_sequences_are_separate_calls():
    (q, k, v), ends = randoms(torch.float32, queries=90, keys=90), [0, 17, 17, 80]
    wanted = torch.zeros_like(q)
    for part in map(slice, [0, *ends], ends):
        wanted[:, :, part] = sdpa(q[:, :, part], k[:, :, part], v[:, :, part], is_causal=True)
    torch.testing.assert_close(ws.attention(q, k, v, True, query_ends=torch.tensor(ends)), wanted)


def test_a_table_or_length_out_of_range_reads_nothing_outside_the_cache(place):
    q, k, v = randoms(torch.bfloat16, queries=1, keys=16, batch=3)
    table, lengths = torch.tensor([[9, 0], [-5, 1], [0, 0]]), torch.tensor([2**40, 20, -3])
    found = place.run(ws.paged_attention, q, k, v, table, lengths)
    assert torch.equal(found, place.run(ws.paged_attention, q, k, v, table.clamp(0, 2), lengths.clamp(0, 32)))
    assert found[0].any() and not found[2].any()


@pytest.mark.gpu
def test_one_captured_graph_serves_every_length(real_place):
    q, k, v = map(real_place.put, randoms(torch.bfloat16, queries=1, keys=900))
    lengths, graph = real_place.put(torch.tensor([1])), torch.cuda.CUDAGraph
    real_place.call(ws.attention, q, k, v, lengths=lengths)
    real_place.require_gpu()
    with torch.cuda.graph(graph := graph()):
        out = ws.attention(q, k, v, lengths=lengths)
    for length in (5, 900, 333):
        lengths.fill_(length)
        graph.replay()
        torch.testing.assert_close(out.double(), sdpa(q, k[:, :, :length], v[:, :, :length]), atol=0.02, rtol=0.01)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


Q, KV = zeros(1, 4, 3, 16), zeros(1, 2, 5, 16)
TABLE = {"table": zeros(1, 1, dtype=np.int32), "lengths": zeros(1, dtype=np.int32)}


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"q": Q[0]}, r"q must be \[batch, heads, length, size\]"),
        ({"k": 3.0}, "k must be an array"),
        ({"q": zeros(1, 3, 3, 16)}, "heads % kv_heads"),
        ({"v": KV[:, :, :4]}, "axis 2 of k is 5 and axis 2 of v is 4"),
        ({"q": Q[..., :12], "k": KV[..., :12]}, "head size of q and k is 12"),
        ({"v": zeros(1, 2, 5, 264)}, "head size of v is 264"),
        ({"v": KV[..., :0]}, "head size of v is 0"),
        ({"k": KV.astype(np.float16)}, "array of f32 for k"),
        ({"q": Q.astype(np.float64)}, "q must be f32 or"),
        ({"mask": zeros(3, 4)}, "mask_keys"),
        ({"mask": zeros(3, 5, dtype=np.int64)}, "mask must be bool"),
        ({"window": 0}, "window must be a number of keys"),
        ({"scale": math.nan}, "scale must be a finite number"),
        ({"softcap": -1}, "softcap must be"),
        ({"score": "score + q_index"}, "knows no 'q_index'.*q_idx"),
        ({"score": abs}, "score must be an expression"),
        ({"key_ends": TABLE["lengths"]}, "key_ends needs query_ends"),
        ({"sinks": zeros(2)}, "axis 0 of sinks is 2"),
        (TABLE | {"k_scale": 2}, "for an fp8 cache"),
        (TABLE | {"table": zeros(1, 1)}, "table must be i32 or i64"),
        ({"schedule": {"task_rows": 7}}, "multiple of 6"),
        ({"schedule": {"waves": 3}, "device": "sim:gfx942"}, "waves must be one of"),
        (
            {
                "schedule": {"tile_n": 128, "waves": 16, "fragments": 4},
                "device": "sim:gfx942",
                "q": zeros(1, 4, 99, 16),
            },
            "illegal",
        ),
    ],
)
def test_a_bad_call(changes, message):
    with pytest.raises((ws.ArgumentError, ws.SpecError), match=message):
        (ws.paged_attention if "table" in changes else ws.attention)(**{"q": Q, "k": KV, "v": KV} | changes)
