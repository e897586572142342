// A wave copies what it staged to its place in each output, neighbouring lanes to neighbouring items.

//# for array in outputs
//# set column, pack = array.staged, array.pack
// %before is the sum of the items before this wave's: how many the output has already, or what cumsum adds.
func.func private @scatter_item_${array.name}(${array.view.declared}, %from: !shared, %first: i64, %item: i32,
    %start: i64, %before: !total) {
  %zero = arith.constant 0 : i32
  %slot = arith.${"subi" if array.reads_backward else "addi"} %zero, %item : i32
  %at = llvm.getelementptr %from[%slot] : (!shared, i32) -> !shared, ${column.type}
  %staged = llvm.load %at <alignment = ${column.size}> : !shared -> ${column.type}
//# if op == "nonzero"
  %position = arith.extui %staged : i16 to i64
  %value = arith.addi %start, %position : i64
//# elif op == "cumsum" and partial == total
  %value = ${add} %before, %staged : !partial
//# elif op == "cumsum"
  %narrow = arith.trunc${"f" if is_float else "i"} %before : !total to !partial
  %value = ${add} %narrow, %staged : !partial
//# endif
  %item64 = arith.extui %item : i32 to i64
  %index = arith.addi %first, %item64 : i64
  func.call @store_${array.name}(${array.view.names}, %index, ${"%value" if op in ("nonzero", "cumsum") else "%staged"})
      : (${array.view.types}, i64, ${array.value}) -> ()
  return
}

//# set item_types = "(" ~ array.view.types ~ ", !shared, i64, i32, i64, !total) -> ()"
// Writes %wanted items from place %first on, or as many as there is room for.
func.func private @scatter_${array.name}(${array.view.declared}, %room: i64, %from: !shared, %first: i64, %wanted: i32,
    %start: i64, %before: !total) {
  %none = arith.constant 0 : i64
  %left = arith.subi %room, %first : i64
  %free = arith.maxsi %left, %none : i64
  %wanted64 = arith.extui %wanted : i32 to i64
  %count64 = arith.minui %wanted64, %free : i64
  %count = arith.trunci %count64 : i64 to i32
  %lane = func.call @lane() : () -> i32

  // A short first step, so that the others each fill whole cache lines.
  %target = llvm.getelementptr %${array.name}[%first] : (!global, i64) -> !global, ${array.bits}
  %address = llvm.ptrtoint %target : !global to i32
  %zero = arith.constant 0 : i32
  %size = arith.constant ${array.size} : i32
  %boundary = arith.constant ${[128, 32 * array.size] | min} : i32
  %negated = arith.subi %zero, %address : i32
  %gap_bytes = arith.remui %negated, %boundary : i32
  %gap = arith.divui %gap_bytes, %size : i32
  %head = arith.minui %gap, %count : i32
  %is_in_head = arith.cmpi ult, %lane, %head : i32
  scf.if %is_in_head {
    func.call @scatter_item_${array.name}(${array.view.names}, %from, %first, %lane, %start, %before) : ${item_types}
  }

  %pack = arith.constant ${pack} : i32
  %sweep = arith.constant ${pack * wave} : i32
  %after_head = arith.subi %count, %head : i32
  %tail = arith.remui %after_head, %pack : i32
  %end = arith.subi %count, %tail : i32
  %own = arith.muli %lane, %pack : i32
  %begin = arith.addi %head, %own : i32
  scf.for %item = %begin to %end step %sweep : i32 {
//# if pack == 1
    func.call @scatter_item_${array.name}(${array.view.names}, %from, %first, %item, %start, %before) : ${item_types}
//# else
    // Narrow items leave ${pack} at a time.
//# set vector = "vector<" ~ pack ~ "x" ~ array.bits ~ ">"
//# if array.reads_backward
    %lowest = arith.constant ${1 - pack} : i32
    %slot = arith.subi %lowest, %item : i32
//# endif
    %at = llvm.getelementptr %from[${"%slot" if array.reads_backward else "%item"}] : (!shared, i32) -> !shared, ${array.bits}
    %staged = llvm.load %at <alignment = ${array.size}> : !shared -> ${vector}
    %packed = vector.shuffle %staged, %staged [${range(pack) | sort(reverse=array.reads_backward) | join(", ")}] : ${vector}, ${vector}
    %word = llvm.bitcast %packed : ${vector} to i32
    %to = llvm.getelementptr %target[%item] : (!global, i32) -> !global, ${array.bits}
    llvm.store %word, %to <alignment = 4${store_hint}> : i32, !global
//# endif
  } {loop_annotation = #by_four}
//# if pack > 1
  %is_in_tail = arith.cmpi ult, %lane, %tail : i32
  scf.if %is_in_tail {
    %item = arith.addi %end, %lane : i32
    func.call @scatter_item_${array.name}(${array.view.names}, %from, %first, %item, %start, %before) : ${item_types}
  }
//# endif
  return
}

//# endfor
