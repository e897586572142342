//# set load_type = "(" ~ x.memory ~ ", i32, i32, i32, " ~ x.storage ~ ") -> " ~ x.words
//# if is_centered
      ${runs.element("%center", inputs[-1], "%zero")}
//# else
      %padding = arith.constant ${0 if x.storage == "i16" else 0.0} : ${x.storage}
//# endif
//# set padding = "%center" if is_centered else "%padding"
      %head = func.call @load(%x_memory, %x_start, %first, %count, ${padding}) : ${load_type}
//# if is_shared
//# include "quantize/tables.mlir"
//# endif

      %held = arith.constant ${tiling.run * tiling.runs} : i32
      %reach = arith.constant ${shuffle_lanes} : i32
//# for key in code.reductions
      // The block's largest ${key}, in this thread's runs first.
      %head_${key} = func.call @largest_${key}(%head) : (${x.words}) -> i32
      %${key}1 = scf.for %step = %run to %held step %run iter_args(%so_far = %head_${key}) -> i32 : i32 {
        %at = arith.addi %first, %step : i32
        %values = func.call @load(%x_memory, %x_start, %at, %count, ${padding}) : ${load_type}
        %key = func.call @largest_${key}(%values) : (${x.words}) -> i32
        %larger = arith.maxui %so_far, %key : i32
        scf.yield %larger : i32
      }
//# include "quantize/across_lanes.mlir"
//# endfor
//# if is_centered
      %range, %lowest, %highest = func.call @nested_range(%key${tiling.lanes}, %low${tiling.lanes}, %center, %table, %nested_table)
          : (i32, i32, f32, tensor<?xf32>, tensor<?xf32>) -> (i32, i32, i32)
//# endif
      %scale, %shrink, %factor = func.call @block_scale(${"%range" if is_centered else "%key" ~ tiling.lanes})
          : (i32) -> (${absmax.storage}, f32, f32)

      %in_block = arith.remui %first, %block : i32
      %starts_block = arith.cmpi eq, %in_block, %zero : i32
      %is_inside = arith.cmpi slt, %first, %count : i32
      %stores_scale = arith.andi %starts_block, %is_inside : i1
      scf.if %stores_scale {
        %number = arith.divui %first, %block : i32
        %position = arith.addi %absmax_start, %number : i32
        %index = arith.index_castui %position : i32 to index
        memref.store %scale, %absmax_memory[%index] : ${absmax.memory}
      }

      %per_byte = arith.constant ${8 // spec.format.bits} : i32
      %bytes = arith.ceildivui %count, %per_byte : i32
      scf.for %step = %zero to %held step %run : i32 {
        %at = arith.addi %first, %step : i32
//# if tiling.runs > 1
        %values = func.call @load(%x_memory, %x_start, %at, %count, ${padding}) : ${load_type}
//# endif
        %packed = func.call @encode(${"%values" if tiling.runs > 1 else "%head"}, %shrink, %factor${", %table" if tables}
                                    ${", %center, %lowest, %highest" if is_centered})
            : (${x.words}, f32, f32${", tensor<?xf32>" if tables}${", f32, i32, i32" if is_centered}) -> ${data.words}
        %byte = arith.divui %at, %per_byte : i32
        func.call @store(%packed, %data_memory, %data_start, %byte, %bytes)
            : (${data.words}, ${data.memory}, i32, i32, i32) -> ()
      }
