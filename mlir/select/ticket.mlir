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

//# if prefetched
// Hides the wait for a ticket. Whoever draws the tile with this workgroup's id does so at about this time,
// and then finds the first ${prefetched} items of each wave on their way to the cache.
func.func private @prefetch(${reading.declared}, %wave: i32) {
  %id = gpu.block_id x
  %tile = arith.index_castui %id : index to i64
  %tile_items = arith.constant ${tile_items} : i64
  %span = arith.constant ${span} : i32
  %tile_start = arith.muli %tile, %tile_items : i64
  %wave_start = arith.muli %wave, %span : i32
  %lane = func.call @lane() : () -> i32
  %wanted = arith.constant ${prefetched} : i32
//# for array in inputs
//# set line = 128 // array.size
//# for first in range(0, prefetched, wave * line)
//# set v = "%" ~ array.name ~ "_" ~ loop.index0
  ${v}_line = arith.constant ${line} : i32
  ${v}_first = arith.constant ${first} : i32
  ${v}_own = arith.muli %lane, ${v}_line : i32
  ${v}_in_wave = arith.addi ${v}_first, ${v}_own : i32
  ${v}_in_tile = arith.addi %wave_start, ${v}_in_wave : i32
  ${v}_wide = arith.extui ${v}_in_tile : i32 to i64
  ${v}_index = arith.addi %tile_start, ${v}_wide : i64
  ${v}_is_wanted = arith.cmpi ult, ${v}_in_wave, %wanted : i32
  ${v}_exists = arith.cmpi slt, ${v}_index, %n : i64
  ${v}_goes = arith.andi ${v}_is_wanted, ${v}_exists : i1
  scf.if ${v}_goes {
    %at = llvm.getelementptr %${array.name}[${v}_index] : (!global, i64) -> !global, ${array.bits}
    llvm.inline_asm has_side_effects "prefetch.global.L2 [$0];", "l" %at : (!global) -> ()
  }
//# endfor
//# endfor
  return
}

//# endif
