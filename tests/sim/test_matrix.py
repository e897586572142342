"""What IREE's kernels do not show of the matrix instructions and transposing reads."""

import ml_dtypes
import numpy as np
import pytest

from sim.handwritten import launch
from wavesmith.sim import SimulationError


def run(code, registers, words, target="gfx950", **settings):
    """`registers` has a row of bytes for each lane, which go to v8 and up. Gives v64 and up in the same form."""
    registers = np.ascontiguousarray(registers).view(np.uint32)
    result = np.zeros((len(registers), words), np.uint32)
    lines = [f"v_mul_u32_u24 v1, {registers.strides[0]}, v0", f"v_mul_u32_u24 v2, {4 * words}, v0"]
    lines += [f"global_load_dword v{8 + n}, v1, s[4:5] offset:{4 * n}" for n in range(registers.shape[1])]
    lines += [code, *(f"global_store_dword v2, v{64 + n}, s[6:7] offset:{4 * n}" for n in range(words))]
    launch("\n".join(lines), registers, result, target=target, **settings)
    return result


def as_matrix(registers, size):
    matrix = np.empty((size, size), np.float32)
    for lane, word in np.ndindex(registers.shape):
        row = word // 4 * 8 + lane // size * 4 + word % 4
        matrix[row, lane % size] = registers.view(np.float32)[lane, word]
    return matrix


def test_32x32x2_with_a_constant_addend():
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 2, 32)).astype(np.float32)
    result = run("v_mfma_f32_32x32x2_f32 v[64:79], v8, v9, 0.5", np.stack([a.ravel(), b.ravel()], axis=1), 16)
    np.testing.assert_array_equal(as_matrix(result, 32), a.T @ b + 0.5)


def lane_bytes(matrix, lane):
    size, depth = matrix.shape
    row, group = matrix[lane % size].view(np.uint8), lane // size
    if matrix.dtype == ml_dtypes.float4_e2m1fn:
        codes = row[32 * group :][:32]
        return [*(codes[::2] | codes[1::2] << 4), *[0] * 16]
    return [*row[16 * group :][:16], *row[depth // 2 + 16 * group :][:16]]


SMALL_FLOATS = {0: ml_dtypes.float8_e4m3fn, 1: ml_dtypes.float8_e5m2, 4: ml_dtypes.float4_e2m1fn}


@pytest.mark.parametrize("size", [16, 32])
@pytest.mark.parametrize("cbsz, blgp, a_byte, b_byte", [(0, 1, 0, 3), (1, 4, 1, 2), (4, 0, 2, 1)])
def test_each_block_of_32_takes_its_own_scale(size, cbsz, blgp, a_byte, b_byte):
    random, depth = np.random.default_rng(1), 2048 // size
    a, b = (random.integers(-4, 5, (size, depth)).astype(SMALL_FLOATS[code]) for code in (cbsz, blgp))
    scales = random.integers(125, 130, (2, size, depth // 32, 4), np.uint8)
    rows = [
        [*lane_bytes(a, lane), *lane_bytes(b, lane), *scales[:, lane % size, lane // size].ravel()]
        for lane in range(64)
    ]
    words = size * size // 64
    code = (
        f"v_mfma_scale_f32_{size}x{size}x{depth}_f8f6f4 v[64:{63 + words}], v[8:{11 if cbsz == 4 else 15}], "
        f"v[16:{19 if blgp == 4 else 23}], 0, v24, v25 op_sel:[{a_byte % 2},{b_byte % 2},0] "
        f"op_sel_hi:[{a_byte // 2},{b_byte // 2},0] cbsz:{cbsz} blgp:{blgp}"
    )
    left = a.astype(float) * 2 ** (scales[0, ..., a_byte] - 127.0).repeat(32, axis=1)
    right = b.astype(float) * 2 ** (scales[1, ..., b_byte] - 127.0).repeat(32, axis=1)
    np.testing.assert_array_equal(as_matrix(run(code, np.array(rows, np.uint8), words), size), left @ right.T)


@pytest.mark.parametrize("signs, product", [("[0,0,0]", 255 * 254), ("[1,0,0]", -254), ("[1,1,0]", 2)])
def test_wmma_takes_signed_and_unsigned_bytes(signs, product):
    registers = np.tile(np.repeat(np.uint8([255, 254]), 8), (32, 1))
    code = f"v_wmma_i32_16x16x16_iu8 v[64:71], v[8:9], v[10:11], 1 neg_lo:{signs}"
    assert set(run(code, registers, 8, "gfx1201").view(np.int32).ravel()) == {16 * product + 1}


def test_gfx11_needs_its_operands_in_both_half_waves():
    registers = np.ones((32, 32), np.float16)
    code = "v_wmma_f32_16x16x16_f16 v[64:71], v[8:15], v[16:23], 0"
    assert set(run(code, registers, 8, "gfx1100").view(np.float32).ravel()) == {16}
    registers[21, 30] = 2
    with pytest.raises(SimulationError, match=r"matrix-operand: lanes 5 and 21 .* of B"):
        run(code, registers, 8, "gfx1100")


@pytest.mark.parametrize("factors, spoiled", [("v8, v3", 5), ("v3, v8", 16)])
def test_an_unwritten_element_spoils_its_row_or_column_alone(factors, spoiled):
    # Lane 5 has row 5 of A, whose sums are in lanes 16 to 31, or column 5 of B.
    code = f"""
        v_cmp_ne_u32 vcc, 5, v0
        v_cndmask_b32 v3, v4, v8, vcc
        v_mfma_f32_16x16x4_f32 v[64:67], {factors}, 0"""
    with pytest.raises(SimulationError, match="uninitialized") as caught:
        run(code, np.ones((64, 1), np.float32), 4)
    assert caught.value.lane == spoiled


@pytest.mark.parametrize(
    "code",
    [
        "v_mfma_f32_16x16x4_f16 v[64:79], v[8:9], v[8:9], 0",
        "v_mfma_f32_16x16x4_f32 v[64:67], v8, v8, 0 blgp:1",
        "v_mfma_f32_16x16x128_f8f6f4 v[64:67], v[8:13], v[8:15], 0 cbsz:2",
        "v_wmma_f32_16x16x16_f16 v[64:71], v[8:11], v[8:11], 0",
    ],
)
def test_other_forms_are_refused(code):
    with pytest.raises(SimulationError, match="unsupported"):
        launch(code, target="gfx950")


TRANSPOSE = "v_lshlrev_b32 v3, 3, v0\nds_write_b64 v3, v[8:9]\n{}\nds_read_b64_tr_b4 v[64:65], v3"


def test_a_transposing_read_of_nibbles():
    def packed(tiles):
        return (tiles[..., ::2] | tiles[..., 1::2] << 4).reshape(64, 8)

    tiles = np.random.default_rng(2).integers(0, 16, (4, 16, 16), np.uint8)
    result = run(TRANSPOSE.format(""), packed(tiles), 2, lds=512)
    np.testing.assert_array_equal(result.view(np.uint8), packed(tiles.transpose(0, 2, 1)))


@pytest.mark.parametrize("before, kind", [("s_mov_b64 exec, 7", "matrix-operand"), ("v_mov_b32 v3, 4", "misaligned")])
def test_a_transposing_read_needs_every_lane_and_alignment(before, kind):
    with pytest.raises(SimulationError, match=kind):
        run(TRANSPOSE.format(before), np.zeros((64, 8), np.uint8), 2, lds=512)
