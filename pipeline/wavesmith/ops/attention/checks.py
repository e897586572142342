"""Check attention kernels."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from wavesmith.compiler import iree
from wavesmith.dtypes import BOOL, DTYPES
from wavesmith.ops.attention.reference import by_definition, wrong_rows
from wavesmith.ops.attention.spec import Spec, usual_scale
from wavesmith.ops.checking import Mismatch, Trial, random_array


class Sizes(NamedTuple):
    sequences: int
    heads: int
    kv_heads: int
    queries: int  # of the longest sequence, as are the keys
    keys: int


_CASES = (Sizes(2, 4, 2, 1, 300), Sizes(1, 3, 1, 70, 135), Sizes(2, 1, 1, 45, 23), Sizes(1, 1, 1, 2, 0))


def _paged(spec: Spec, inputs: dict[str, Any], random: np.random.Generator) -> dict[str, Any]:
    """The same keys and values in shuffled pages. What is not in use holds NaN, or a page that does not exist."""
    size, (sequences, heads, keys, _) = spec.given.page_size, inputs["k"].shape
    width = -(-keys // size)
    table = random.permutation(sequences * width).reshape(sequences, width)
    caches = {name: random_array(random, spec.cache, (table.size, heads, size, inputs[name].shape[3])) for name in "kv"}
    for name, cache in caches.items():
        cache[...] = np.nan
        for number, length in enumerate(inputs["lengths"]):
            page, slot = divmod(np.arange(length), size)
            cache[table[number, page], :, slot] = inputs[name][number, :, :length].swapaxes(0, 1)
    is_used = np.arange(width) * size < inputs["lengths"][:, None]
    return caches | {"table": np.where(is_used, table, -1).astype(DTYPES[spec.given.table].numpy)}


def sample_inputs(spec: Spec, sizes: Sizes, random: np.random.Generator) -> dict[str, Any]:
    """Where sequences may differ, all but the first are shorter."""
    given, (sequences, heads, kv_heads, queries, keys) = spec.given, sizes
    counts = [np.array([most, *random.integers(most + 1, size=sequences - 1)]) for most in (queries, keys)]
    batches, kv_batches = (1, sequences if given.page_size else 1) if given.ends else (sequences, sequences)
    inputs: dict[str, Any] = {"scale": usual_scale(spec.size) / 2}
    if given.ends:
        inputs["query_ends"], queries = counts[0].cumsum().astype(DTYPES[given.ends].numpy), counts[0].sum() + 1
    if given.ends and not given.page_size:
        inputs["key_ends"], keys = counts[1].cumsum().astype(DTYPES[given.ends].numpy), counts[1].sum()
    inputs["q"] = random_array(random, spec.dtype, (batches, heads, queries, spec.size))
    for name, size in (("k", spec.size), ("v", spec.v_size)):
        inputs[name] = random_array(random, spec.cache, (kv_batches, kv_heads, keys, size))
        for number, length in enumerate(counts[1] if given.lengths else ()):
            inputs[name][number, :, length:] = np.nan
    inputs |= {"lengths": counts[1].astype(DTYPES[given.lengths].numpy)} if given.lengths else {}
    if given.page_size:
        inputs |= _paged(spec, inputs, random)
        keys = inputs["table"].shape[1] * given.page_size
    if given.mask:
        mask = inputs["mask"] = random_array(
            random, DTYPES[given.mask], (batches, 1, queries, keys)[-given.mask_rank :]
        )
        mask[..., keys // 8 : keys * 5 // 8] = False if given.mask == BOOL.name else -np.inf
    inputs |= {"sinks": random_array(random, DTYPES[given.sinks], (heads,))} if given.sinks else {}
    inputs |= {"window": int(max(1, sizes.keys * 2 // 3))} if given.window else {}
    return inputs | ({"v_scale": 0.75} if spec.cache.is_fp8 else {})


def check(spec: Spec, inputs: dict[str, Any], results: Any, also_by_definition: bool = False) -> None:
    wrong = wrong_rows(spec, inputs, results)
    if also_by_definition:
        wrong |= wrong_rows(spec, inputs, results, by_definition)
    if wrong.any():
        first = np.argwhere(wrong)[0].tolist()
        raise Mismatch(f"{wrong.sum()} of {wrong.size} rows are wrong, the first being {first}")


def verify(trial: Trial) -> Iterator[str]:
    spec = Spec.from_entry(trial.kernel.definition["op"], trial.kernel.definition)
    for sizes in _CASES:
        yield ", ".join(f"{name} = {size}" for name, size in sizes._asdict().items())
        inputs = sample_inputs(spec, sizes, trial.random)
        check(spec, inputs, trial.call(**inputs), bool(iree.find_compiler()))
