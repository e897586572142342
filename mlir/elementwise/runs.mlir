      // Several dimensions. The rows are cut into runs of ${run} and numbered straight through, so that
      // threads stay busy however short a row is. %runs is never read: it gives the loop its length.
//# set numbered = "memref<?x" ~ outputs[0].storage ~ ", strided<[1]>, #hal.descriptor_type<storage_buffer>>"
      %runs = memref.subview %${outputs[0].name}_memory[0] [%iterations] [1] : ${outputs[0].memory} to ${numbered}
      linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]} ins(%runs : ${numbered}) {
      ^bb0(%unread: ${outputs[0].storage}):
      %number = linalg.index 0 : index
      %rest0 = arith.index_castui %number : index to i32
//# for axis in range(rank - 1)
      %at${axis} = arith.divui %rest${axis}, %runs_from${axis + 1} : i32
      %rest${axis + 1} = arith.remui %rest${axis}, %runs_from${axis + 1} : i32
//# endfor
      %at${rank - 1} = arith.muli %rest${rank - 1}, %run : i32
//# for array in arrays
//# set a = "%" ~ array.name
//# for axis in range(rank)
//# set before = a ~ ("_offset" if loop.first else "_at" ~ (axis - 1))
//# if not loop.last or array.access == "strided"
      ${a}_step${axis} = arith.muli %at${axis}, ${a}_stride${axis} : i32
      ${a}_at${axis} = arith.addi ${before}, ${a}_step${axis} : i32
//# elif array.access != "splat"
      ${a}_at${axis} = arith.addi ${before}, %at${axis} : i32
//# endif
//# endfor
//# endfor
//# set length, extent = run, run
//# include "elementwise/expression.mlir"
      linalg.yield
      }
