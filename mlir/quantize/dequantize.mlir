      // A thread's runs lie a workgroup's width apart, so that neighbouring lanes store neighbouring vectors.
      %per_byte = arith.constant ${8 // spec.format.bits} : i32
      %bytes = arith.ceildivui %count, %per_byte : i32
      %last = arith.subi %count, %one : i32
      %padding = arith.constant 0 : i8
//# if spec.nested
      %nested_block = arith.constant ${nested_block} : i32
      ${runs.element("%center", inputs[3], "%zero")}
//# else
      %center = arith.constant 0.0 : f32
//# endif
//# set each = range(tiling.runs)
//# for n in each
      %ahead${n} = arith.constant ${n * tiling.threads * tiling.run} : i32
      %at${n} = arith.addi %first, %ahead${n} : i32
      %byte${n} = arith.divui %at${n}, %per_byte : i32
      %inside${n} = arith.minui %at${n}, %last : i32
      %block${n} = arith.divui %inside${n}, %block : i32
      ${runs.element("%stored" ~ n, absmax, "%block" ~ n)}
//# if spec.nested
      %outer_block${n} = arith.divui %block${n}, %nested_block : i32
      ${runs.element("%outer" ~ n, inputs[2], "%outer_block" ~ n)}
//# endif
//# endfor

      // One branch for all the loads keeps them in flight together.
//# set all_words = ([data.words] * tiling.runs) | join(", ")
      %past = arith.addi %at${tiling.runs - 1}, %run : i32
      %is_whole = arith.cmpi sle, %past, %count : i32
      %packed:${tiling.runs} = scf.if %is_whole -> (${all_words}) {
//# for n in each
        %words${n} = func.call @load_whole(%data_memory, %data_start, %byte${n}) : (${data.memory}, i32, i32) -> ${data.words}
//# endfor
        scf.yield %words${each | join(", %words")} : ${all_words}
      } else {
//# for n in each
        %words${n} = func.call @load(%data_memory, %data_start, %byte${n}, %bytes, %padding)
            : (${data.memory}, i32, i32, i32, i8) -> ${data.words}
//# endfor
        scf.yield %words${each | join(", %words")} : ${all_words}
      }
//# if is_shared
//# include "quantize/tables.mlir"
//# endif

//# for n in each
      %shrink${n}, %scale${n} = func.call @read_scale(%stored${n}${", %outer" ~ n ~ ", %center, %nested_table" if spec.nested})
          : (${absmax.storage}${", f32, f32, tensor<?xf32>" if spec.nested}) -> (f32, f32)
      %values${n} = func.call @decode(%packed#${n}, %shrink${n}, %scale${n}, %table)
          : (${data.words}, f32, f32, tensor<?xf32>) -> ${x.words}
      func.call @store(%values${n}, %x_memory, %x_start, %at${n}, %count) : (${x.words}, ${x.memory}, i32, i32, i32) -> ()
//# endfor
