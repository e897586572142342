"""Why a tile's number comes from a counter: the same select, hanging and then finishing, on a simulated MI300X.

A tile waits for the counts of all earlier tiles. When other streams share the chip, workgroups need not start
in order. Numbered by their ids, the few that run can all be waiting for one that has no place to start.
"""

import numpy as np

import wavesmith as ws

x = np.random.default_rng(0).standard_normal(50_000, np.float32)
crowded = ws.SimulatedDevice("gfx942", order="shuffled", resident=3)

for tile_order in ("block_id", "ticket"):
    try:
        kept = ws.select(x, "x > 0", device=crowded, schedule={"tile_order": tile_order})
    except ws.WavesmithError as error:
        print(f"{tile_order}: {error}")
    else:
        verdict = "equal to" if np.array_equal(kept, x[x > 0]) else "different from"
        print(f"{tile_order}: kept {len(kept):,} items, {verdict} NumPy's")
