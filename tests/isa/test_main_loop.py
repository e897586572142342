from sim.handwritten import make_kernel
from wavesmith.cli.main_loop import main_loop_lines
from wavesmith.isa.main_loop import find_main_loop
from wavesmith.isa.summary import MemoryAccess, summarize
from wavesmith.targets import TARGETS

MFMA = "v_mfma_f32_16x16x32_bf16 v[0:3], v[8:11], v[12:15], v[0:3]\n"


def loop(label, body):
    return f".L{label}:\n{body}\ns_cbranch_scc1 .L{label}\n"


def main_loop(code):
    kernel = make_kernel(code, waits=False)
    return find_main_loop(kernel.instructions, kernel.labels)


def test_mix_order_and_widths():
    body = f"""
        buffer_load_dwordx4 v4, s[8:11], 0 offen lds
        ds_read_b64_tr_b16 v[8:9], v5
        ds_read_u16_d16_hi v10, v5
        {MFMA * 2}
        s_waitcnt vmcnt(0)
        s_barrier
        ds_write2_b64 v5, v[8:9], v[10:11] offset1:1
        global_load_lds_dword v4, s[8:9]
        global_load_dwordx4 v[20:23], v4, s[8:9]"""
    found = main_loop(MFMA * 5 + loop("k", body))
    assert (found.order, found.instructions, found.instructions_per_matrix) == ("D R2 M2 w B W D G o", 11, 5.5)
    assert (found.global_load_widths, found.lds_read_widths) == ({4: 1, 16: 2}, {2: 1, 8: 1})
    assert (found.longest_load_run, found.longest_lds_read_run, found.mix["direct load"]) == (3, 2, 2)
    printed = main_loop_lines("gemm", found)
    assert printed[0] == "    gemm: main loop of 11, 5.50 for each matrix instruction"
    assert "      order  D R2 M2 w B W D G o" in printed
    assert "      loads  global 2x16B, 1x4B; LDS 1x8B, 1x2B" in printed


def test_the_busiest_innermost_loop_wins_and_the_shortest_of_equals():
    inner = loop("few", MFMA) + loop("long", MFMA * 2 + "s_nop 0") + loop("short", MFMA * 2)
    assert main_loop(loop("tiles", MFMA * 9 + inner)).order == "M2 o"


def test_a_jump_back_need_not_be_a_loop():
    assert main_loop(f"s_branch .Llate\n.Learly:\n{MFMA}s_endpgm\n.Llate:\ns_branch .Learly") is None


def test_a_loop_entered_in_the_middle_starts_at_its_head():
    code = f"s_branch .Lhead\n.Llatch:\ns_barrier\n.Lhead:\n{MFMA}s_cbranch_scc1 .Llatch"
    assert main_loop(code).order == "M o B"


def test_multiply_adds_stand_in_where_there_is_no_matrix_instruction():
    found = main_loop(loop("k", "v_dot2c_f32_f16 v0, v1, v2\nv_dual_mov_b32 v5, 0 :: v_dual_fmac_f32 v0, v1, v2"))
    assert (found.order, found.has_matrix_instructions) == ("M2 o", False)
    assert main_loop(loop("k", "v_add_f32 v0, v1, v2")) is None


def test_only_moves_of_sums_are_accumulator_moves():
    body = f"""
        v_mov_b64_e32 v[30:31], v[2:3]
        ds_read_b32 v1, v5
        v_mov_b32_e32 v32, v1
        v_mov_b32_e32 v2, v30
        v_accvgpr_read_b32 v33, a0
        {MFMA}"""
    assert main_loop(loop("k", body)).accumulator_moves == 3


PTX = """.visible .entry gemm(
	.param .u64 gemm_param_0
)
.maxntid 128, 1, 1
{
	.reg .b32 	%r<9>;
	ld.global.nc.v4.b32 	{%r1, %r2, %r3, %r4}, [%rd1];
$L__BB0_1:                              // %loop
	.pragma "nounroll";
	cp.async.cg.shared.global [%r1], [%rd1+64], 16, %r5;
	cp.async.commit_group;
	bar.sync 	0;
	ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%r1, %r2, %r3, %r4}, [%r6];
	mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
		{%r7, %r8, %r7, %r8},
		{%r1, %r2, %r3, %r4},
		{%r1, %r2},
		{%r7, %r8, %r7, %r8};
	@%p1 bra 	$L__BB0_2;
	bra.uni 	$L__BB0_1;
$L__BB0_2:
	st.global.v2.b32 	[%rd2], {%r7, %r8};
	ret;
}
"""


def test_ptx():
    code = summarize(PTX, TARGETS["cuda"])["gemm"]
    assert (code.loads, code.stores) == ((MemoryAccess(16), MemoryAccess(16, direct=True)), (MemoryAccess(8),))
    assert (code.main_loop.order, code.main_loop.lds_read_widths) == ("D w B R M o2", {16: 1})
