//# import "select/syntax.mlir" as syntax with context
// On a CPU a tile may not be running while another waits for it, so nothing waits. There are three dispatches:
// every tile's sums, one scan over those, and every tile's items. Entry t + 1 of the state belongs to tile t.
//# set sum_count = sums | length
//# set totals = (["!total"] * sum_count) | join(", ")

func.func private @tile_bounds(%n: i64) -> (i64, i64, i64) {
  %id = stream.dispatch.workgroup.id[0] : index
  %tile = arith.index_castui %id : index to i64
  %items = arith.constant ${tile_items} : i64
  %first = arith.muli %tile, %items : i64
  %full = arith.addi %first, %items : i64
  %end = arith.minsi %full, %n : i64
  return %tile, %first, %end : i64, i64, i64
}

func.func private @entry(%state: !global, %tile: i64, %word: i64) -> !global {
  %row = llvm.getelementptr %state[%tile] : (!global, i64) -> !global, !llvm.array<${sum_count} x i64>
  %at = llvm.getelementptr %row[%word] : (!global, i64) -> !global, i64
  return %at : !global
}

func.func private @terms_at(${reading.declared}, %index: i64) -> (${sums.types}) {
//# for array in inputs
  %${array.name}_item = func.call @load_${array.name}(${array.view.names}, %index) : (${array.view.types}, i64) -> ${array.bits}
//# endfor
//# if key
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %is_origin = arith.cmpi eq, %index, %zero : i64
  %after_one = arith.maxui %index, %one : i64
  %preceding = arith.subi %after_one, %one : i64
  %previous = func.call @load_in0(${key.view.names}, %preceding) : (${key.view.types}, i64) -> ${key.bits}
//# endif
  %terms:${sum_count} = func.call @terms(${term_arguments.names}) : (${term_arguments.types}) -> (${sums.types})
  return ${sums.results("%terms")} : ${sums.types}
}
//# set terms_at = "func.call @terms_at(" ~ reading.names ~ ", %index) : (" ~ reading.types ~ ", i64) -> (" ~ sums.types ~ ")"

func.func @${name}_sum(${syntax.bindings(inputs)}, ${words.declared}, %state_binding: !stream.binding) {
  ${syntax.pointers(inputs)}
  %one = arith.constant 1 : i64
  %nothing = arith.constant ${nothing} : !total
  %tile, %first, %end = func.call @tile_bounds(%n) : (i64) -> (i64, i64, i64)
  %totals:${sum_count} = scf.for %index = %first to %end step %one
      iter_args(${sums | map("first") | join(" = %nothing, ")} = %nothing) -> (${totals}) : i64 {
    %terms:${sum_count} = ${terms_at}
//# for sum in range(sum_count)
    %term${sum} = func.call @widen(%terms#${sum}) : (!partial) -> !total
    %next_sum${sum} = ${add} %sum${sum}, %term${sum} : !total
//# endfor
    scf.yield ${sums.names | replace("%", "%next_")} : ${totals}
  }
//# for sum in range(sum_count)
  %word${sum} = arith.constant ${sum_count + sum} : i64
  %at${sum} = func.call @entry(%state, %tile, %word${sum}) : (!global, i64, i64) -> !global
  llvm.store %totals#${sum}, %at${sum} : !total, !global
//# endfor
  return
}

func.func @${name}_scan(%state_binding: !stream.binding, %tile_count: index) {
  ${syntax.pointers([])}
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %nothing = arith.constant ${nothing} : !total
  %tiles = arith.index_castui %tile_count : index to i64
//# for sum in range(sum_count)
  %word${sum} = arith.constant ${sum} : i64
  %origin${sum} = func.call @entry(%state, %zero, %word${sum}) : (!global, i64, i64) -> !global
  llvm.store %nothing, %origin${sum} : !total, !global
  scf.for %tile = %zero to %tiles step %one iter_args(%before = %nothing) -> !total : i64 {
    %word = arith.constant ${sum_count + sum} : i64
    %at = func.call @entry(%state, %tile, %word) : (!global, i64, i64) -> !global
    %own = llvm.load %at : !global -> !total
    %through = ${add} %before, %own : !total
    llvm.store %through, %at : !total, !global
    scf.yield %through : !total
  }
//# endfor
  return
}

func.func @${name}(%state_binding: !stream.binding, ${syntax.bindings(inputs + written)},
    ${words.declared}) {
  ${syntax.pointers(inputs + written)}
  %one = arith.constant 1 : i64
  %tile, %first, %end = func.call @tile_bounds(%n) : (i64) -> (i64, i64, i64)
//# for edge in ["before", "through"]
//# set next_row = loop.index0 * sum_count
//# for sum in range(sum_count)
  %${edge}_word${sum} = arith.constant ${next_row + sum} : i64
  %${edge}_at${sum} = func.call @entry(%state, %tile, %${edge}_word${sum}) : (!global, i64, i64) -> !global
  %${edge}${sum} = llvm.load %${edge}_at${sum} : !global -> !total
//# endfor
//# endfor
//# if op == "cumsum"
  scf.for %index = %first to %end step %one iter_args(%sum = %before0) -> !total : i64 {
    %term = ${terms_at}
    %wide = func.call @widen(%term) : (!partial) -> !total
    %next = ${add} %sum, %wide : !total
//# if partial != total
    %narrow = arith.trunc${"f" if is_float else "i"} %next : !total to !partial
//# endif
    func.call @store_out0(${outputs[0].view.names}, %index, ${"%next" if partial == total else "%narrow"})
        : (${outputs[0].view.types}, i64, !partial) -> ()
    scf.yield %next : !total
  }
//# else
//# if op == "partition"
//# for edge, position in [("before", "%first"), ("through", "%end")]
  %${edge}_others = arith.subi ${position}, %${edge}0 : i64
  %${edge}${sum_count} = arith.subi %${edge}_others, ${"%" ~ edge ~ "1" if sum_count == 2 else "%no_offset"} : i64
//# endfor
//# endif
  %last = arith.subi %n, %one : i64
  // Every item is stored at the next free place, and only a kept one moves that on, so there is no branch to
  // mispredict. The loop ends on the tile's last kept item, before it could touch the next tile's places.
//# for part in range(sum_count + (op == "partition"))
//# set is_mirrored = is_joined and part == 1
  %limit${part} = arith.minsi %through${part}, %room${0 if is_joined else part} : i64
  scf.while (%index = %first, %place = %before${part}) : (i64, i64) -> (i64, i64) {
    %has_room = arith.cmpi slt, %place, %limit${part} : i64
    %has_items = arith.cmpi slt, %index, %end : i64
    %goes_on = arith.andi %has_room, %has_items : i1
    scf.condition(%goes_on) %index, %place : i64, i64
  } do {
  ^bb0(%index: i64, %place: i64):
    %terms:${sum_count} = ${terms_at}
    %mirrored = arith.subi %last, %place : i64
//# for array in outputs if is_joined or array.part == part
//# if op != "nonzero"
//# set source = inputs[array.column]
    %${array.name}_item = func.call @load_${source.name}(${source.view.names}, %index) : (${source.view.types}, i64) -> ${source.bits}
//# endif
    func.call @store_${array.name}(${array.view.names}, ${"%mirrored" if is_mirrored else "%place"}, ${"%index" if op == "nonzero" else "%" ~ array.name ~ "_item"})
        : (${array.view.types}, i64, ${array.value}) -> ()
//# endfor
//# if part < sum_count
    %step = func.call @widen(%terms#${part}) : (!partial) -> !total
//# else
    %either = arith.ori %terms#0, %terms#${sum_count - 1} : !partial
    %taken = func.call @widen(%either) : (!partial) -> !total
    %step = arith.subi %one, %taken : i64
//# endif
    %next_index = arith.addi %index, %one : i64
    %next_place = arith.addi %place, %step : i64
    scf.yield %next_index, %next_place : i64, i64
  }
//# endfor
  %is_last = arith.cmpi eq, %end, %n : i64
  scf.if %is_last {
    func.call @store_counts(%count, %n, %through${range(sum_count) | join(", %through")}) : (!global, i64${", i64" * sum_count}) -> ()
  }
//# endif
  return
}
