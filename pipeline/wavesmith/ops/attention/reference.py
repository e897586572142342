"""What an attention should give, in f64. It checks kernels; it never stands in for one."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from wavesmith.codegen.expression.reference import Array, evaluate
from wavesmith.ops.attention.spec import Spec

_ROUNDINGS = {"bf16": 2.0**-8, "f16": 2.0**-11, "f32": 2.0**-19}


def _sequences(spec: Spec, inputs: Mapping[str, Any]) -> Iterator[tuple[int, int, Array, Array]]:
    """Each one's batch, its number, and the places of its queries and keys."""
    (batches, _, queries, _), page_size = inputs["q"].shape, spec.given.page_size
    keys = inputs["table"].shape[1] * page_size if page_size else inputs["k"].shape[2]

    def span(name: str, number: int, total: int) -> Array:
        return np.arange(*np.clip([0, *inputs[name]][number : number + 2] if name in inputs else [0, total], 0, total))

    for number in range(len(inputs["query_ends"]) if spec.given.ends else batches):
        own = span("key_ends", number, max(0, min(keys, inputs["lengths"][number])) if spec.given.lengths else keys)
        yield number * (not spec.given.ends), number, span("query_ends", number, queries), own


def expected(spec: Spec, inputs: Mapping[str, Any]) -> tuple[Array, Array]:
    """The result and the log-sum-exp."""
    given, (batches, heads, length, _) = spec.given, inputs["q"].shape
    sinks = inputs["sinks"].astype(float)[:, None] if given.sinks else np.full((heads, 1), -np.inf)
    out, lse = np.zeros((batches, heads, length, spec.v_size)), np.zeros((batches, heads, length)) + sinks
    for batch, number, queries, keys in _sequences(spec, inputs):
        page, slot = (batch, keys) if not given.page_size else divmod(keys, given.page_size)
        page = inputs["table"][number][page] if given.page_size else page
        k, v = (inputs[name][page, :, slot].astype(float).swapaxes(0, 1) for name in "kv")
        k, v = (each.repeat(heads // len(each), axis=0) for each in (k, v))
        scores = inputs["q"][batch][:, queries].astype(float) @ k.swapaxes(1, 2) * inputs["scale"]
        head, q_idx, kv_idx = np.indices(scores.shape)
        scores = given.softcap * np.tanh(scores / given.softcap) if given.softcap else scores
        if spec.score:
            names = {"score": scores, "batch": number, "head": head, "q_idx": q_idx, "kv_idx": kv_idx}
            scores = np.zeros(scores.shape) + evaluate(spec.score, names | {"q_len": len(queries), "kv_len": len(keys)})
        behind = q_idx + len(keys) - len(queries) - kv_idx
        is_seen = ((behind >= 0) | (not given.causal)) & (np.abs(behind) < inputs.get("window", np.inf))
        if given.mask:
            whole = np.broadcast_to(
                inputs["mask"], (batches, heads, length, max([inputs["mask"].shape[-1], *keys + 1]))
            )
            mask = whole[batch][:, queries][:, :, keys]
            scores, is_seen = (scores, is_seen & mask) if mask.dtype == bool else (scores + mask.astype(float), is_seen)
        scores = np.where(is_seen, scores, -np.inf)
        total = np.logaddexp(np.logaddexp.reduce(scores, axis=2, initial=-np.inf), sinks)
        weights = np.exp(scores - np.where(total > -np.inf, total, 0)[..., None])
        out[batch][:, queries], lse[batch][:, queries] = weights @ v * inputs.get("v_scale", 1), total
    return out, lse


def wrong_rows(spec: Spec, inputs: Mapping[str, Any], results: Any) -> Array:
    """A mask, for scores of ordinary size. Weights and results both round to q's type."""
    (out, lse), found = expected(spec, inputs), results if spec.given.lse else [results]
    sizes = np.abs(out).max(axis=3, keepdims=True)
    allowed = 3 * _ROUNDINGS[spec.dtype.name] * np.where(sizes > 0, np.maximum(sizes, sizes.max(initial=0) / 8), 0)
    is_right = (np.abs(found[0].astype(float) - out) <= allowed).all(axis=3)
    return np.asarray(~(is_right & (not spec.given.lse or np.isclose(found[1], lse, rtol=2e-5, atol=2e-5))))
