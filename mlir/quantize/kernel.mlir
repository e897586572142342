// One dispatch of the quantize family, and the function that launches it.
// Lines that start with `//#` and text inside dollar-braces are filled in by Jinja.
//
// Each array arrives as memory that starts on a 64-byte boundary, with an offset in elements.
// Positions are 32 bits wide: the caller splits a larger problem into several calls.
//# set arrays = inputs + outputs
//# set is_shared = tiling.threads > 1
//# set LDS = "#gpu.address_space<workgroup>"
//# import "interface.mlir" as interface
//# import "quantize/runs.mlir" as runs

stream.executable private @${name}_code {
  stream.executable.export public @${name} workgroups(%count: index) -> (index, index, index) {
    %one = arith.constant 1 : index
    %tile = arith.constant ${tiling.tile} : index
    %tiles = arith.ceildivui %count, %tile : index
    stream.return %tiles, %one, %one : index, index, index
  }
  builtin.module {
//# for table in tables if table.values is not none
    memref.global "private" constant @${name}_${table.name} : memref<${table.length}xf32> = dense<[${table.literal}]>
//# endfor

    func.func @${name}(
${interface.parameters(arrays, words)}) {
${interface.memories(arrays)}
      %zero = arith.constant 0 : i32
      %one = arith.constant 1 : i32
      %run = arith.constant ${tiling.run} : i32
      %block = arith.constant ${spec.block_size} : i32
      %tile = arith.constant ${tiling.tile} : i32
//# for array in arrays
//# set a = "%" ~ array.name
      // Where vectors must be aligned, the caller has seen to it; the mask tells LLVM.
      ${a}_mask = arith.constant ${0 - (array.alignment if is_aligned else 1)} : i32
      ${a}_start = arith.andi ${a}_offset, ${a}_mask : i32
//# endfor
      %workgroup_id = stream.dispatch.workgroup.id[0] : index
      %workgroup = arith.index_castui %workgroup_id : index to i32
      %tile_start = arith.muli %workgroup, %tile : i32
      %thread_id = ${"gpu.thread_id x upper_bound " ~ tiling.threads if is_shared else "arith.constant 0 : index"}
      %thread = arith.index_castui %thread_id : index to i32
      %in_round = arith.muli %thread, %run : i32
//# if not is_shared
//# include "quantize/tables.mlir"
//# endif
//# if tiling.tile > tiling.round
      %round = arith.constant ${tiling.round} : i32
      %tile_end = arith.addi %tile_start, %tile : i32
      %end = arith.minsi %tile_end, %count : i32
      scf.for %round_start = %tile_start to %end step %round : i32 {
      %first = arith.addi %round_start, %in_round : i32
//# include "quantize/" ~ tiling.kind ~ ".mlir"
      }
//# else
      %first = arith.addi %tile_start, %in_round : i32
//# include "quantize/" ~ tiling.kind ~ ".mlir"
//# endif
      return
    }
//# if tiling.kind != "mean"

//# include "quantize/" ~ ("encode" if tiling.kind == "quantize" else "decode") ~ ".mlir"
${runs.functions(*((x, data) if tiling.kind == "quantize" else (data, x)))}
//# endif
  }
}

//# call interface.launcher(name, inputs, outputs, words, "%workload")
  %workload = arith.index_castui %count : i32 to index
//# endcall
