"""Kernels from a few lines of assembly."""

import re

import numpy as np

from wavesmith.isa.assembly import parse_assembly
from wavesmith.sim import Options, Region, Simulator
from wavesmith.targets import TARGETS


def make_text(body, target="gfx942", pointers=1, lds=0, scratch=0, data="", first_pointer=4, waits=True, **settings):
    """The body finds its pointers in s[4:5], s[6:7] and so on, its workgroup in s2 and its thread in v0.

    With `waits`, each of its memory instructions is followed by a wait for everything.
    """
    wait = "s_wait_idle" if target.startswith("gfx12") else "s_waitcnt 0"
    body = re.sub(r"\b(global|buffer|flat|scratch|ds|s_load|s_atomic)_.*", rf"\g<0>\n{wait}", body) if waits else body
    settings = {
        "group_segment_fixed_size": lds,
        "private_segment_fixed_size": scratch,
        "user_sgpr_kernarg_segment_ptr": 1,
        "wavefront_size32": int(TARGETS[target].wave_size == 32),
    } | settings
    arguments = "s[4:5]" if settings.get("user_sgpr_private_segment_buffer") else "s[0:1]"
    places = [(n, first_pointer + 2 * n) for n in range(pointers)]
    lines = [".type probe,@function", "probe:"]
    lines += [f"s_load_dwordx2 s[{at}:{at + 1}], {arguments}, {8 * n}" for n, at in reversed(places)]
    lines += [wait]
    lines += ["s_mov_b32 s2, ttmp9"] if target.startswith("gfx12") else []
    lines += [body, "s_endpgm", ".size probe", data, ".amdhsa_kernel probe"]
    lines += [f".amdhsa_{name} {value}" for name, value in settings.items()]
    lines += [".end_amdhsa_kernel", "amdhsa.kernels:", "  - .args:"]
    for n in range(pointers):
        lines += [f"      - .offset: {8 * n}", "        .size: 8", "        .value_kind: global_buffer"]
    lines += ["    .name: probe", "amdhsa.version:"]
    return "\n".join(lines)


def make_kernel(*args, **settings):
    return parse_assembly(make_text(*args, **settings))["probe"]


def launch(body, *regions, target="gfx942", grid=(1,), block=None, options=Options(), **settings):  # noqa: B008
    """Each region, or array that may be read and written, is one pointer. Gives the counters."""
    regions = [
        region if isinstance(region, Region) else Region.of(f"array{n}", region, writable=True)
        for n, region in enumerate(regions)
    ]
    kernel = make_kernel(body, target, len(regions), **settings)
    with Simulator(TARGETS[target], options).call(regions) as call:
        return call.launch(kernel, grid, block or [TARGETS[target].wave_size], [region.address for region in regions])


def lanes_of_v1(body, *regions, target="gfx942", **settings):
    """What one wave has in v1 after the body. Its own pointers start at s[6:7]."""
    lanes = TARGETS[target].wave_size
    result = np.zeros(lanes, np.uint32)
    store = f"""
        s_mov_b{lanes} {"exec" if lanes == 64 else "exec_lo"}, -1
        v_lshlrev_b32 v99, 2, v0
        global_store_dword v99, v1, s[4:5]"""
    launch(body + store, result, *regions, target=target, **settings)
    return result
