"""What each arithmetic instruction computes, in tables that all generations share."""

import functools
import re

from wavesmith.sim.semantics import compare, convert, dots, floating, integer, scalar
from wavesmith.sim.semantics.table import Operation

_OPERATIONS = {
    key: operation
    for family in (compare, convert, dots, floating, integer, scalar)
    for key, operation in family.TABLE.operations.items()
}

# Later generations renamed instructions without changing them. The tables use gfx9's names.
_RENAMINGS = (
    (r"^v_dual_", "v_"),
    (r"_(nc|num)_", "_"),
    (r"^v_add_co_ci_", "v_addc_co_"),
    (r"^v_sub(rev)?_co_ci_", r"v_subb\1_co_"),
    (r"^v_mad_co_", "v_mad_"),
    (r"^s_add_co_ci_", "s_addc_"),
    (r"^s_sub_co_ci_", "s_subb_"),
    (r"^s_(addk?|sub)_co_", r"s_\1_"),
    (r"_not1_", "n2_"),
    (r"_not0_", "n1_"),
    (r"^v_clz_i32_u32", "v_ffbh_u32"),
    (r"^v_cls_i32", "v_ffbh_i32"),
    (r"^v_ctz_i32_b32", "v_ffbl_b32"),
    (r"^s_clz_i32_u", "s_flbit_i32_b"),
    (r"^s_cls_i32", "s_flbit_i32"),
    (r"^s_ctz_", "s_ff1_"),
    (r"_dx9_zero_", "_legacy_"),
    (r"^v_accvgpr_(read|write|mov)_b32", "v_mov_b32"),
    # Scalar float instructions compute what their vector namesakes do.
    (r"^v_s_", "v_"),
    (r"^s_(?!cmp|cvt_hi)(\w+_f(16|32)|cvt_f32_[iu]32)$", r"v_\1"),
    (r"^v_cvt_pk_rtz_", "v_cvt_pkrtz_"),
)


@functools.cache
def find_operation(mnemonic: str, operand_count: int, fp8: str, variant: str = "") -> Operation | None:
    """Some conversions depend on the target's flavour of `fp8`, and have a `variant` for a float mode."""
    for pattern, replacement in _RENAMINGS:
        mnemonic = re.sub(pattern, replacement, mnemonic)
    names = (f"{mnemonic}{flavour}{ending}" for ending in (f".{variant}", "") for flavour in ("", f".{fp8}"))
    return next(filter(None, (_OPERATIONS.get((name, operand_count)) for name in names)), None)
