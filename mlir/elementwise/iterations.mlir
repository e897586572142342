//# if rank == 1
      %count = arith.index_castui %size0 : i32 to index
//# else
      %runs_from${rank - 1} = arith.divui %size${rank - 1}, %run : i32
//# for axis in range(rank - 1) | reverse
      %runs_from${axis} = arith.muli %size${axis}, %runs_from${axis + 1} : i32
//# endfor
      %count = arith.index_castui %runs_from0 : i32 to index
//# endif
