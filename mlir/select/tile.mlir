//# import "select/syntax.mlir" as syntax with context
// Zeroes the ticket counter and every status.
func.func @${name}_reset(%length: index, %state_binding: !stream.binding) {
  ${syntax.pointers([])}
  %threads = arith.constant ${threads} : index
  %group = gpu.block_id x
  %thread = gpu.thread_id x
  %first = arith.muli %group, %threads : index
  %word = arith.addi %first, %thread : index
  %exists = arith.cmpi ult, %word, %length : index
  scf.if %exists {
    %word64 = arith.index_castui %word : index to i64
    %at = llvm.getelementptr %state[%word64] : (!global, i64) -> !global, i64
    llvm.store %no_offset, %at <alignment = 8> : i64, !global
  }
  return
}

// The sum of what the first %waves waves of this tile left in %partials.
func.func private @sum_of_waves(%partials: !shared, %waves: i32) -> !total {
  %sum0 = arith.constant ${nothing} : !partial
//# for each in range(waves)
  %wave${each} = arith.constant ${each} : i32
  %at${each} = llvm.getelementptr %partials[${each}] : (!shared) -> !shared, !partial
  %partial${each} = llvm.load %at${each} : !shared -> !partial
  %counts${each} = arith.cmpi ult, %wave${each}, %waves : i32
  %added${each} = ${add} %sum${each}, %partial${each} : !partial
  %sum${each + 1} = arith.select %counts${each}, %added${each}, %sum${each} : !partial
//# endfor
  %total = func.call @widen(%sum${waves}) : (!partial) -> !total
  return %total : !total
}

// One workgroup takes one tile: ticket, load and rank, look back, scatter.
func.func @${name}(%state_binding: !stream.binding, ${syntax.bindings(inputs + written)},
    ${words.declared}) {
  ${syntax.pointers(inputs + written)}
  %zero = arith.constant 0 : i32
  %none = arith.constant 0 : i64
  %width = arith.constant ${wave} : i32
  %waves = arith.constant ${waves} : i32
  %span = arith.constant ${span} : i32
  %span64 = arith.constant ${span} : i64

  // LDS holds each wave's staged items; then for each sum its waves' shares and the earlier tiles'; then the ticket.
//# set lds = "memref<" ~ lds_bytes ~ "xi8, #gpu.address_space<workgroup>>"
  %lds_memory = memref.alloc() alignment = 16 : ${lds}
  %lds_index = memref.extract_aligned_pointer_as_index %lds_memory : ${lds} -> index
  %lds_address = arith.index_castui %lds_index : index to i64
  %lds = llvm.inttoptr %lds_address : i64 to !shared
  %ticket_slot = llvm.getelementptr %lds[${lds_bytes - 8}] : (!shared) -> !shared, i8
//# for sum in range(sums | length)
  %partials${sum} = llvm.getelementptr %lds[${waves * stage_bytes + sum * 8 * (waves + 2)}] : (!shared) -> !shared, i8
  %earlier_slot${sum} = llvm.getelementptr %partials${sum}[${waves}] : (!shared) -> !shared, i64
//# endfor

  %thread = func.call @thread() : () -> i32
  %lane = func.call @lane() : () -> i32
  %is_first_lane = arith.cmpi eq, %lane, %zero : i32
  %own_wave = arith.divui %thread, %width : i32
  %wave = func.call @uniform(%own_wave) : (i32) -> i32
  %stage = llvm.getelementptr %lds[%wave] : (!shared, i32) -> !shared, !llvm.array<${stage_bytes} x i8>

//# if prefetched
  func.call @prefetch(${reading.names}, %wave) : (${reading.types}, i32) -> ()
//# endif
  %tile = func.call @ticket(%state, %ticket_slot) : (!global, !shared) -> i32
  %waves_before_tile = arith.muli %tile, %waves : i32
  %waves_before = arith.addi %waves_before_tile, %wave : i32
  %waves_before64 = arith.extui %waves_before : i32 to i64
  %first = arith.muli %waves_before64, %span64 : i64
  %remaining = arith.subi %n, %first : i64
  %at_least_none = arith.maxsi %remaining, %none : i64
  %valid64 = arith.minsi %at_least_none, %span64 : i64
  %valid = arith.trunci %valid64 : i64 to i32

  %is_whole = arith.cmpi eq, %valid, %span : i32
  %has_items = arith.cmpi ne, %valid, %zero : i32
//# set signature = "(" ~ reading.types ~ ", !shared, i64, i32) -> (" ~ sums.types ~ ")"
  %own:${sums | length} = scf.if %is_whole -> (${sums.types}) {
    %sums:${sums | length} = func.call @load_and_stage_whole(${reading.names}, %stage, %first, %span) : ${signature}
    scf.yield ${sums.results("%sums")} : ${sums.types}
  } else {
    %some:${sums | length} = scf.if %has_items -> (${sums.types}) {
      %sums:${sums | length} = func.call @load_and_stage_ragged(${reading.names}, %stage, %first, %valid) : ${signature}
      scf.yield ${sums.results("%sums")} : ${sums.types}
    } else {
      %nothing = arith.constant ${nothing} : !partial
      scf.yield ${(["%nothing"] * sums | length) | join(", ")} : ${sums.types}
    }
    scf.yield ${sums.results("%some")} : ${sums.types}
  }
  scf.if %is_first_lane {
//# for sum in range(sums | length)
    %at${sum} = llvm.getelementptr %partials${sum}[%wave] : (!shared, i32) -> !shared, !partial
    llvm.store %own#${sum}, %at${sum} : !partial, !shared
//# endfor
  }
  gpu.barrier

//# for sum in range(sums | length)
  %looker${sum} = arith.constant ${sum % waves} : i32
  %looks${sum} = arith.cmpi eq, %wave, %looker${sum} : i32
  scf.if %looks${sum} {
    %statuses = llvm.getelementptr %state[${state_header_words + sum * status_words}] : (!global) -> !global, i64
    %of_tile = func.call @sum_of_waves(%partials${sum}, %waves) : (!shared, i32) -> !total
    %earlier = func.call @look_back(%statuses, %tile, %of_tile) : (!global, i32, !total) -> !total
    scf.if %is_first_lane {
      llvm.store %earlier, %earlier_slot${sum} <alignment = 8> : !total, !shared
    }
  }
  %earlier_waves${sum} = func.call @sum_of_waves(%partials${sum}, %wave) : (!shared, i32) -> !total
//# endfor
  gpu.barrier

//# for sum in range(sums | length)
  %earlier_tiles${sum} = llvm.load %earlier_slot${sum} <alignment = 8> : !shared -> !total
  %before${sum} = ${add} %earlier_tiles${sum}, %earlier_waves${sum} : !total
//# if op == "partition"
  %rest_before${sum} = arith.subi ${"%rest_before0" if sum else "%first"}, %before${sum} : i64
  %rest_count${sum} = arith.subi ${"%rest_count0" if sum else "%valid"}, %own#${sum} : i32
//# endif
//# endfor
//# set rest_before, rest_count = "%rest_before" ~ (sums | length - 1), "%rest_count" ~ (sums | length - 1)
//# for array in outputs
//# set a, column = "%" ~ array.name, array.staged
//# set call = "func.call @scatter_" ~ array.name ~ "(" ~ array.view.names ~ ", %room" ~ array.part
//# set signature = "(" ~ array.view.types ~ ", i64, !shared, i64, i32, i64, !total) -> ()"
  ${a}_column = llvm.getelementptr %stage[${column.offset}] : (!shared) -> !shared, i8
//# if op == "cumsum"
  ${call}, ${a}_column, %first, %valid, %first, %before0) : ${signature}
//# elif array.reads_backward
  ${a}_from = llvm.getelementptr ${a}_column[${span - 1}] : (!shared) -> !shared, ${column.type}
  ${call}, ${a}_from, ${rest_before}, ${rest_count}, %first, %none) : ${signature}
//# else
  ${a}_from = llvm.getelementptr ${a}_column[${array.part * span}] : (!shared) -> !shared, ${column.type}
  ${call}, ${a}_from, %before${array.part}, %own#${array.part}, %first, %none) : ${signature}
//# endif
//# if is_joined
  // The rejected items are staged in reverse, which is how they end this output.
  ${a}_skipped = arith.subi %span, ${rest_count} : i32
  ${a}_rest = llvm.getelementptr ${a}_column[${a}_skipped] : (!shared, i32) -> !shared, ${column.type}
  ${a}_count = arith.extui ${rest_count} : i32 to i64
  ${a}_end = arith.subi %n, ${rest_before} : i64
  ${a}_first = arith.subi ${a}_end, ${a}_count : i64
  ${call}, ${a}_rest, ${a}_first, ${rest_count}, %first, %none) : ${signature}
//# endif
//# endfor
//# if count

  // The wave that holds the last item knows the totals. With no items, that is the very first wave.
  %reaches_end = arith.cmpi sle, %remaining, %span64 : i64
  %is_origin = arith.cmpi eq, %first, %none : i64
  %takes_part = arith.ori %has_items, %is_origin : i1
  %is_last = arith.andi %reaches_end, %takes_part : i1
  %reports = arith.andi %is_last, %is_first_lane : i1
  scf.if %reports {
//# for sum in range(sums | length)
    %own_total${sum} = func.call @widen(%own#${sum}) : (!partial) -> !total
    %total${sum} = arith.addi %before${sum}, %own_total${sum} : i64
//# endfor
    func.call @store_counts(%count, %n, %total${range(sums | length) | join(", %total")}) : (!global, i64${", i64" * sums | length}) -> ()
  }
//# endif
  return
}
