"""What an attention should give. It checks kernels; it never stands in for one."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from wavesmith.codegen.expression.lowering import lower
from wavesmith.codegen.expression.reference import Array, evaluate
from wavesmith.codegen.values import Body, Value
from wavesmith.ops.attention.spec import LONGEST, PLAIN, POSITIONS, Spec
from wavesmith.ops.program.family import definition
from wavesmith.targets import TARGETS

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


class _Sequence(NamedTuple):
    """Arrays are [heads, length, size]. The mask is added to the scores, and it and the sinks may be -inf."""

    q: Array
    k: Array
    v: Array
    mask: Array
    sinks: Array
    scale: float
    window: int
    number: int


def _in_numpy(spec: Spec, own: _Sequence) -> tuple[Array, Array]:
    given, queries, keys = spec.given, own.q.shape[1], own.k.shape[1]
    k, v = (each.repeat(len(own.q) // len(each), axis=0) for each in (own.k, own.v))
    scores = own.q @ k.swapaxes(1, 2) * own.scale
    head, q_idx, kv_idx = np.indices(scores.shape)
    scores = given.softcap * np.tanh(scores / given.softcap) if given.softcap else scores
    if spec.score:
        names = {"score": scores, "batch": own.number, "head": head, "q_idx": q_idx, "kv_idx": kv_idx}
        scores = np.zeros(scores.shape) + evaluate(spec.score, names | {"q_len": queries, "kv_len": keys})
    behind = q_idx + keys - queries - kv_idx
    is_seen = ((behind >= 0) | (not given.causal)) & (np.abs(behind) < own.window) & (own.mask != -np.inf)
    scores = np.add(scores, own.mask, out=np.full(scores.shape, -np.inf), where=is_seen)
    total = np.logaddexp(np.logaddexp.reduce(scores, axis=2, initial=-np.inf), own.sinks[:, None])
    return np.exp(scores - np.where(total > -np.inf, total, 0)[..., None]) @ v, total


def by_definition(spec: Spec, own: _Sequence) -> tuple[Array, Array]:
    """From mlir/attention/definition.mlir."""
    body = Body()
    names = {name: Value(body, f"%{name}", "i32") for name in POSITIONS} | {"score": Value(body, "%score", "f32")}
    score = lower(spec.score, names, body, TARGETS["cpu"]) if spec.score else names["score"]
    options = {"causal": spec.given.causal, "softcap": spec.given.softcap}
    kernel = definition(PLAIN, **options, score_lines=body.lines, new_score=score.name)
    q, mask, sinks = (each.reshape(len(own.k), -1, *each.shape[1:]) for each in (own.q, own.mask, own.sinks))
    out, lse = kernel(*(np.array(each, np.float32, order="C") for each in (q, own.k, own.v, mask, sinks)), *own[-3:])
    return out.reshape(*own.q.shape[:2], -1), lse.reshape(own.q.shape[:2])


Attend = Callable[[Spec, _Sequence], tuple[Array, Array]]


def _expected(spec: Spec, inputs: Mapping[str, Any], attend: Attend) -> tuple[Array, Array]:
    """The result and the log-sum-exp."""
    given, (batches, heads, length, _) = spec.given, inputs["q"].shape
    sinks = inputs["sinks"].astype(float) if given.sinks else np.full(heads, -np.inf)
    out, lse = np.zeros((batches, heads, length, spec.v_size)), np.zeros((batches, heads, length)) + sinks[:, None]
    mask = inputs.get("mask", np.zeros(1))
    mask = np.where(mask, 0.0, -np.inf) if mask.dtype == bool else mask.astype(float)
    for batch, number, queries, keys in _sequences(spec, inputs):
        if not (len(queries) and len(keys)):
            continue
        page, slot = (batch, keys) if not given.page_size else divmod(keys, given.page_size)
        page = inputs["table"][number][page] if given.page_size else page
        k, v = (inputs[name][page, :, slot].astype(float).swapaxes(0, 1) for name in "kv")
        whole = np.broadcast_to(mask, (batches, heads, length, max(mask.shape[-1], keys[-1] + 1)))
        arrays = inputs["q"][batch][:, queries].astype(float), k, v, whole[batch][:, queries][:, :, keys], sinks
        found = attend(spec, _Sequence(*arrays, inputs["scale"], min(inputs.get("window", LONGEST), LONGEST), number))
        out[batch][:, queries], lse[batch][:, queries] = found
    return out * inputs.get("v_scale", 1), lse


def wrong_rows(spec: Spec, inputs: Mapping[str, Any], results: Any, attend: Attend = _in_numpy) -> Array:
    """A mask, for scores of ordinary size. Weights and results both round to q's type."""
    (out, lse), found = _expected(spec, inputs, attend), results if spec.given.lse else [results]
    sizes = np.abs(out).max(axis=3, keepdims=True)
    allowed = 3 * _ROUNDINGS[spec.dtype.name] * np.where(sizes > 0, np.maximum(sizes, sizes.max(initial=0) / 8), 0)
    is_right = (np.abs(found[0].astype(float) - out) <= allowed).all(axis=3)
    return np.asarray(~(is_right & (not spec.given.lse or np.isclose(found[1], lse, rtol=2e-5, atol=2e-5))))
