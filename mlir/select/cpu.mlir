//# import "select/syntax.mlir" as syntax with context
// On a CPU a tile may not be running while another waits for it, so nothing waits. There are three dispatches:
// every tile's sums, one scan over those, and every tile's items. A tile's row of the state has the sums before
// it, and then for every 64 items a mask of those that each predicate took. A last row has the totals.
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
  %row = llvm.getelementptr %state[%tile] : (!global, i64) -> !global, !llvm.array<${state_words_per_tile} x i64>
  %at = llvm.getelementptr %row[%word] : (!global, i64) -> !global, i64
  return %at : !global
}

//# if op != "cumsum"
// The masks of the 64 items from %group on, and how many of those items exist.
func.func private @masks_of(%state: !global, %tile: i64, %first: i64, %end: i64, %group: i64) -> (!global, i64) {
  %one = arith.constant 1 : i64
  %width = arith.constant 64 : i64
  %sums = arith.constant ${sum_count} : i64
  %in_tile = arith.subi %group, %first : i64
  %number = arith.divui %in_tile, %width : i64
  %after_sums = arith.addi %number, %one : i64
  %word = arith.muli %after_sums, %sums : i64
  %masks = func.call @entry(%state, %tile, %word) : (!global, i64, i64) -> !global
  %left = arith.subi %end, %group : i64
  %items = arith.minsi %left, %width : i64
  return %masks, %items : !global, i64
}
//# endif
//# set masks_of = "func.call @masks_of(%state, %tile, %first, %end, %group) : (!global, i64, i64, i64, i64) -> (!global, i64)"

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
//# if op == "cumsum"
  %totals:1 = scf.for %index = %first to %end step %one iter_args(%sum = %nothing) -> !total : i64 {
    %term = ${terms_at}
    %wide = func.call @widen(%term) : (!partial) -> !total
    %next = ${add} %sum, %wide : !total
    scf.yield %next : !total
  }${" {loop_annotation = #vectorized}" if not rank}
//# else
  %width = arith.constant 64 : i64
  %totals:${sum_count} = scf.for %group = %first to %end step %width
      iter_args(${sums | map("first") | join(" = %nothing, ")} = %nothing) -> (${totals}) : i64 {
    %masks, %items = ${masks_of}
    %taken:${sum_count} = scf.for %bit = %nothing to %items step %one
        iter_args(%mask${range(sum_count) | join(" = %nothing, %mask")} = %nothing) -> (${totals}) : i64 {
      %index = arith.addi %group, %bit : i64
      %terms:${sum_count} = ${terms_at}
//# for sum in range(sum_count)
      %term${sum} = func.call @widen(%terms#${sum}) : (!partial) -> !total
      %placed${sum} = arith.shli %term${sum}, %bit : i64
      %next_mask${sum} = arith.ori %mask${sum}, %placed${sum} : i64
//# endfor
      scf.yield %next_mask${range(sum_count) | join(", %next_mask")} : ${totals}
    }${" {loop_annotation = #vectorized}" if not rank}
//# for sum in range(sum_count)
    %at${sum} = llvm.getelementptr %masks[${sum}] : (!global) -> !global, i64
    llvm.store %taken#${sum}, %at${sum} : i64, !global
    %count${sum} = math.ctpop %taken#${sum} : i64
    %next_sum${sum} = arith.addi %sum${sum}, %count${sum} : i64
//# endfor
    scf.yield ${sums.names | replace("%", "%next_")} : ${totals}
  }
//# endif
//# for sum in range(sum_count)
  %word${sum} = arith.constant ${state_words_per_tile + sum} : i64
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
    %word = arith.constant ${state_words_per_tile + sum} : i64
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
//# set next_row = loop.index0 * state_words_per_tile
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
  %others = arith.subi %first, %before0 : i64
  %before${sum_count} = arith.subi %others, ${"%before1" if sum_count == 2 else "%no_offset"} : i64
//# endif
  %all = arith.constant -1 : i64
  %width = arith.constant 64 : i64
  %last = arith.subi %n, %one : i64
  // Walking a mask's set bits mispredicts one branch for 64 items, and never touches those that are not kept.
//# for part in range(sum_count + (op == "partition"))
  scf.for %group = %first to %end step %width iter_args(%group_place = %before${part}) -> i64 : i64 {
    %masks, %items = ${masks_of}
//# for sum in range(sum_count)
    %at${sum} = llvm.getelementptr %masks[${sum}] : (!global) -> !global, i64
    %mask${sum} = llvm.load %at${sum} : !global -> i64
//# endfor
//# if part == sum_count
    %missing = arith.subi %width, %items : i64
    %present = arith.shrui %all, %missing : i64
    %taken = arith.ori %mask0, %mask${sum_count - 1} : i64
    %mask${part} = arith.xori %present, %taken : i64
//# endif
    %kept = math.ctpop %mask${part} : i64
    %next_place = arith.addi %group_place, %kept : i64
    %limit = arith.minsi %next_place, %room${0 if is_joined else part} : i64
    scf.for %place = %group_place to %limit step %one iter_args(%bits = %mask${part}) -> i64 : i64 {
      %bit = math.cttz %bits : i64
      %index = arith.addi %group, %bit : i64
      %mirrored = arith.subi %last, %place : i64
//# for array in outputs if is_joined or array.part == part
//# if op != "nonzero"
//# set source = inputs[array.column]
      %${array.name}_item = func.call @load_${source.name}(${source.view.names}, %index) : (${source.view.types}, i64) -> ${source.bits}
//# endif
      func.call @store_${array.name}(${array.view.names}, ${"%mirrored" if is_joined and part else "%place"}, ${"%index" if op == "nonzero" else "%" ~ array.name ~ "_item"})
          : (${array.view.types}, i64, ${array.value}) -> ()
//# endfor
      %lower = arith.subi %bits, %one : i64
      %later = arith.andi %bits, %lower : i64
      scf.yield %later : i64
    }
    scf.yield %next_place : i64
  }
//# endfor
  %is_last = arith.cmpi eq, %end, %n : i64
  scf.if %is_last {
    func.call @store_counts(%count, %n, %through${range(sum_count) | join(", %through")}) : (!global, i64${", i64" * sum_count}) -> ()
  }
//# endif
  return
}
