import json
from pathlib import Path

KERNELS = """
[kernels.product]
op = "matmul"
dtype = "bf16"
m = 3072
n = 3264
k = 1536
"""


def test_inspect_shows_the_main_loop_and_how_the_cus_fill(wavesmith):
    Path("kernels.toml").write_text(KERNELS)
    assert wavesmith("compile", "kernels.toml", "--target", "gfx950", "-o", "k.wsb").status == 0
    text = wavesmith("inspect", "k.wsb").out
    assert "takes 3072x3264x1536 nn as 204 workgroups: 1 round, which fills 80% of 256 CUs" in text
    assert "for each matrix instruction" in text

    def taken(size):
        variants = json.loads(wavesmith("inspect", "k.wsb", "--json", "--size", size).out)["kernels"][0]["variants"]
        (variant,) = (each for each in variants if "filling" in each)
        return variant["dispatches"][0], variant["filling"]

    dispatch, filling = taken("2x3072x3264x1536")
    assert (filling["workgroups"], filling["rounds"], filling["last_round_share"]) == (408, 2, 152 / 256)
    assert dispatch["main_loop"]["mix"]["direct load"] > 0
    dispatch, filling = taken("1024x1x64")
    assert filling["workgroups"] == 1024 // dispatch["schedule"]["tile_m"]
    for size in ("3072x3264", "0x1x1"):
        refused = wavesmith("inspect", "k.wsb", "--size", size)
        assert refused.status != 0
        assert "--size" in refused.err
