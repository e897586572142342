// Which tile this workgroup takes.
func.func private @ticket(%counter: !global, %slot: !shared) -> i32 {
//# if tile_order == "ticket"
  // Tiles are numbered by arrival, so every tile that we wait for is already running.
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %thread = func.call @thread() : () -> i32
  %is_first = arith.cmpi eq, %thread, %zero : i32
  scf.if %is_first {
    %drawn = llvm.atomicrmw add %counter, %one syncscope("${scope}") monotonic : !global, i32
    llvm.store %drawn, %slot : i32, !shared
  }
  gpu.barrier
  %shared = llvm.load %slot : !shared -> i32
  %tile = func.call @uniform(%shared) : (i32) -> i32
//# else
  // This hangs if later workgroups fill the chip before an earlier one has started.
  %id = gpu.block_id x
  %tile = arith.index_castui %id : index to i32
//# endif
  return %tile : i32
}

