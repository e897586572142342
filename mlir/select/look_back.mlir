// A tile's status is a total and a flag: 0 for nothing yet, 1 for the tile's own sum, 2 for the sum up to and
// including it. The flag is in the low bits of the same word, so no fence is needed. A total that needs all
// 64 bits takes two words, each with a flag, and counts only when the flags agree.

func.func private @status_of(%statuses: !global, %tile: i32) -> !global {
  %at = llvm.getelementptr %statuses[%tile] : (!global, i32) -> !global, !llvm.array<${state_words_per_tile} x i64>
  return %at : !global
}

func.func private @publish(%statuses: !global, %tile: i32, %total: !total, %flag: i64) {
  %zero = arith.constant 0 : i32
  %flag_bits = arith.constant 2 : i64
  %lane = func.call @lane() : () -> i32
  %is_first = arith.cmpi eq, %lane, %zero : i32
  scf.if %is_first {
    %status = func.call @status_of(%statuses, %tile) : (!global, i32) -> !global
    %part0 = arith.bitcast %total : !total to i64
//# if status_words == 2
    %half = arith.constant 32 : i64
    %part1 = arith.shrui %part0, %half : i64
//# endif
//# for word in range(status_words)
    %shifted${word} = arith.shli %part${word}, %flag_bits : i64
    %word${word} = arith.ori %shifted${word}, %flag : i64
    %at${word} = llvm.getelementptr %status[${word}] : (!global) -> !global, i64
    llvm.store %word${word}, %at${word} atomic syncscope("${scope}") monotonic <alignment = 8> : i64, !global
//# endfor
  }
  return
}

// Before tile 0, everything is known and sums to nothing.
func.func private @read_status(%statuses: !global, %tile: i32) -> (!total, i64) {
  %zero = arith.constant 0 : i32
  %pending = arith.constant 0 : i64
  %inclusive = arith.constant 2 : i64
  %flag_bits = arith.constant 2 : i64
  %flag_mask = arith.constant 3 : i64
  %nothing = arith.constant ${nothing} : !total
  %clamped = arith.maxsi %tile, %zero : i32
  %status = func.call @status_of(%statuses, %clamped) : (!global, i32) -> !global
//# for word in range(status_words)
  %at${word} = llvm.getelementptr %status[${word}] : (!global) -> !global, i64
  %word${word} = llvm.load %at${word} atomic syncscope("${scope}") monotonic <alignment = 8> : !global -> i64
  %flag${word} = arith.andi %word${word}, %flag_mask : i64
  %part${word} = arith.shrui %word${word}, %flag_bits : i64
//# endfor
//# if status_words == 2
  %half = arith.constant 32 : i64
  %high = arith.shli %part1, %half : i64
  %bits = arith.ori %high, %part0 : i64
  %agree = arith.cmpi eq, %flag0, %flag1 : i64
  %agreed = arith.select %agree, %flag0, %pending : i64
//# endif
  %found = arith.bitcast ${"%bits" if status_words == 2 else "%part0"} : i64 to !total
  %exists = arith.cmpi sge, %tile, %zero : i32
  %total = arith.select %exists, %found, %nothing : !total
  %flag = arith.select %exists, ${"%agreed" if status_words == 2 else "%flag0"}, %inclusive : i64
  return %total, %flag : !total, i64
}

// Leaves the memory system to the tiles that we wait for.
func.func private @back_off() {
//# if back_off and driver == "hip"
  rocdl.s.sleep ${(back_off / 64) | round(method="ceil") | int}
//# elif back_off
  %nanoseconds = arith.constant ${(back_off / 2) | round(method="ceil") | int} : i32
  llvm.call_intrinsic "llvm.nvvm.nanosleep"(%nanoseconds) : (i32) -> ()
//# endif
  return
}

// The sum of all earlier tiles. One wave reads their statuses, nearest first, until it meets an inclusive one.
func.func private @look_back(%statuses: !global, %tile: i32, %own: !total) -> !total {
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %width = arith.constant ${wave} : i32
  %pending = arith.constant 0 : i64
  %alone = arith.constant 1 : i64
  %inclusive = arith.constant 2 : i64
  %nothing = arith.constant ${nothing} : !total
  func.call @publish(%statuses, %tile, %own, %alone) : (!global, i32, !total, i64) -> ()

  %lane = func.call @lane() : () -> i32
  %previous = arith.subi %tile, %one : i32
  %nearest = arith.subi %previous, %lane : i32
  %unused, %share0 = scf.while (%peer = %nearest, %sum = %nothing) : (i32, !total) -> (i32, !total) {
    %total, %flag = scf.while : () -> (!total, i64) {
      %seen:2 = func.call @read_status(%statuses, %peer) : (!global, i32) -> (!total, i64)
      %is_pending = arith.cmpi eq, %seen#1, %pending : i64
      %must_wait = func.call @any_lane(%is_pending) : (i1) -> i1
      scf.condition(%must_wait) %seen#0, %seen#1 : !total, i64
    } do {
    ^bb0(%stale_total: !total, %stale_flag: i64):
      func.call @back_off() : () -> ()
      scf.yield
    }
    %is_inclusive = arith.cmpi eq, %flag, %inclusive : i64
    %nearer, %in_window = func.call @count_votes(%is_inclusive) : (i1) -> (i32, i32)
    %is_needed = arith.cmpi eq, %nearer, %zero : i32
    %added = ${add} %sum, %total : !total
    %next_sum = arith.select %is_needed, %added, %sum : !total
    %further = arith.subi %peer, %width : i32
    %goes_on = arith.cmpi eq, %in_window, %zero : i32
    scf.condition(%goes_on) %further, %next_sum : i32, !total
  } do {
  ^bb0(%peer: i32, %sum: !total):
    scf.yield %peer, %sum : i32, !total
  }
//# set steps = wave.bit_length() - 1
//# for step in range(steps)
  %distance${step} = arith.constant ${2 ** step} : i32
  %partner${step} = arith.xori %lane, %distance${step} : i32
  %theirs${step} = func.call @from_lane_${total}(%share${step}, %partner${step}) : (!total, i32) -> !total
  %share${step + 1} = ${add} %share${step}, %theirs${step} : !total
//# endfor
  %through = ${add} %share${steps}, %own : !total
  func.call @publish(%statuses, %tile, %through, %inclusive) : (!global, i32, !total, i64) -> ()
  return %share${steps} : !total
}

