"""A whole kernel as an assembler takes it: out = factor * x, by way of dynamic LDS."""

import functools

from sim.llvm import skipping_if_unavailable
from wavesmith.isa.llvm import code_file, run_tool


def scaling_text(more="", target="gfx942"):
    return f"""
	.amdgcn_target "amdgcn-amd-amdhsa--{target}"
	.text
	.globl scale
	.p2align 8
	.type scale,@function
scale:
	s_load_dwordx4 s[4:7], s[0:1], 0x0
	s_load_dword s8, s[0:1], 0x10
	s_load_dword s9, s[0:1], 0x24
	s_waitcnt lgkmcnt(0)
	s_and_b32 s9, s9, 0xffff
	s_mul_i32 s9, s9, s2
	v_add_lshl_u32 v1, s9, v0, 2
	v_lshlrev_b32_e32 v2, 2, v0
	{more}
	global_load_dword v3, v1, s[4:5]
	s_waitcnt vmcnt(0)
	ds_write_b32 v2, v3
	ds_read_b32 v3, v2
	s_waitcnt lgkmcnt(0)
	v_mul_f32_e32 v3, s8, v3
	global_store_dword v1, v3, s[6:7]
	s_endpgm
.Lend:
	.size scale, .Lend-scale
	.section .rodata,"a",@progbits
	.p2align 6
	.amdhsa_kernel scale
		.amdhsa_kernarg_size 40
		.amdhsa_user_sgpr_kernarg_segment_ptr 1
		.amdhsa_next_free_vgpr 4
		.amdhsa_next_free_sgpr 10
		.amdhsa_accum_offset 4
	.end_amdhsa_kernel
	.amdgpu_metadata
---
amdhsa.kernels:
  - .args:
      - .name: x
        .offset: 0
        .size: 8
        .value_kind: global_buffer
      - .name: out
        .offset: 8
        .size: 8
        .value_kind: global_buffer
      - .name: factor
        .offset: 16
        .size: 4
        .value_kind: by_value
      - .offset: 36
        .size: 2
        .value_kind: hidden_group_size_x
    .group_segment_fixed_size: 0
    .kernarg_segment_align: 8
    .kernarg_segment_size: 40
    .max_flat_workgroup_size: 256
    .name: scale
    .private_segment_fixed_size: 0
    .sgpr_count: 16
    .symbol: scale.kd
    .vgpr_count: 4
    .wavefront_size: 64
amdhsa.version:
  - 1
  - 2
...
	.end_amdgpu_metadata
"""


@skipping_if_unavailable()
@functools.cache
def assembled(target="gfx942"):
    with code_file() as path:
        flags = "--triple=amdgcn-amd-amdhsa", f"--mcpu={target}", "--filetype=obj"
        run_tool("llvm-mc", *flags, "-o", path, stdin=scaling_text(target=target))
        return path.read_bytes()
