"""Matrix products that IREE lowers by itself, with the instruction and the tile chosen for it."""

import re
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from sim.compiled import compile_mlir
from wavesmith.sim import Options, Region, Simulator
from wavesmith.targets import TARGETS

DTYPES = {
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "i8": np.int8,
    "i32": np.int32,
    "f8E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "f8E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
}
_BY_CAPITALS = {name.upper(): name for name in DTYPES}


@dataclass(frozen=True)
class Gemm:
    intrinsic: str  # IREE's name, such as MFMA_F32_16x16x16_F16
    shape: tuple = (64, 128, 256)  # M, N, K
    tile: tuple = (64, 64, 128)
    waves: tuple = (2, 2)
    transpose_b: bool = True
    direct: bool = False  # loads straight to LDS

    @property
    def name(self):
        return f"{self.intrinsic}_{'nt' if self.transpose_b else 'nn'}_{int(self.direct)}_gemm"

    @property
    def types(self):
        _, total, _, *factors = self.intrinsic.split("_")
        return [_BY_CAPITALS[name] for name in (factors[0], factors[-1], total)]

    def _config(self, wave_size):
        size, _, depth = map(int, re.search(r"(\d+)x(\d+)x(\d+)", self.intrinsic).groups())
        (m, n, k), (down, across) = self.tile, self.waves
        copy = "#iree_gpu.use_global_load_dma" if self.direct else "#iree_gpu.derived_thread_config"
        return f"""#iree_codegen.compilation_info<
            lowering_config = #iree_gpu.lowering_config<{{
                mma_kind = #iree_gpu.mma_layout<{self.intrinsic}>, workgroup = [{m}, {n}, 0],
                subgroup = [{m // down // size}, {n // across // size}, 0], reduction = [0, 0, {k // depth}],
                promote_operands = [0, 1], promotion_types = [{copy}, {copy}]}}>,
            translation_info = #iree_codegen.translation_info<
                pipeline = #iree_gpu.pipeline<TileAndFuse>
                workgroup_size = [{down * across * wave_size}, 1, 1] subgroup_size = {wave_size},
                {{gpu_pipeline_options = #iree_gpu.pipeline_options<prefetch_num_stages = 2,
                    no_reduce_shared_memory_bank_conflicts = {str(self.direct).lower()}>}}>>"""

    def function(self, wave_size):
        (m, n, k), (left, right, total) = self.shape, self.types
        a, c = f"tensor<{m}x{k}x{left}>", f"tensor<{m}x{n}x{total}>"
        b, b_index = (f"tensor<{n}x{k}x{right}>", "n, k") if self.transpose_b else (f"tensor<{k}x{n}x{right}>", "k, n")
        maps = ", ".join(f"affine_map<(m, n, k) -> ({index})>" for index in ("m, k", b_index, "m, n"))
        return f"""func.func @{self.name}(%a: {a}, %b: {b}) -> {c} {{
          %zero = arith.constant {"0" if total == "i32" else "0.0"} : {total}
          %empty = tensor.empty() : {c}
          %zeros = linalg.fill ins(%zero : {total}) outs(%empty : {c}) -> {c}
          %c = linalg.contract indexing_maps = [{maps}] {{compilation_info = {self._config(wave_size)}}}
              ins(%a, %b : {a}, {b}) outs(%zeros : {c}) -> {c}
          return %c : {c}
        }}
        """

    def inputs(self):
        """Small integers, whose sums are exact in any order."""
        (m, n, k), random = self.shape, np.random.default_rng(0)
        shapes = [(m, k), (n, k) if self.transpose_b else (k, n)]
        return [
            random.integers(-4, 5, shape).astype(DTYPES[name]) for shape, name in zip(shapes, self.types, strict=False)
        ]

    def expected(self):
        a, b = (array.astype(np.float32) for array in self.inputs())
        return a @ (b.T if self.transpose_b else b)


def compile_gemms(gemms, target):
    return compile_mlir("".join(gemm.function(TARGETS[target].wave_size) for gemm in gemms), target)


def run(kernel, grid, target, inputs, result, options=None):
    """Fills `result`, and gives the counters."""
    regions = [Region.of(f"input{n}", array) for n, array in enumerate(inputs)]
    regions.append(Region.of("result", result, writable=True, must_write=True))
    with Simulator(TARGETS[target], options or Options()).call(regions) as call:
        return call.launch(kernel, grid, kernel.required_block, [region.address for region in regions])


def run_gemm(compiled, gemm, target, options=None, kernel=None):
    kernel = kernel or compiled.kernel(gemm.name)
    result = np.zeros(gemm.shape[:2], DTYPES[gemm.types[2]])
    return result, run(kernel, compiled.grids[kernel.name], target, gemm.inputs(), result, options)
