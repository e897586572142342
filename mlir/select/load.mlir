// A wave takes ${span} consecutive items, a row at a time. In each row a lane takes a run of ${run}.

//# for array in inputs
//# set vector = "vector<" ~ run ~ "x" ~ array.bits ~ ">"
// A run that may reach past the end. There it repeats the last item.
func.func private @load_ragged_${array.name}(${array.view.declared}, %first: i64, %last: i64) -> ${vector} {
//# for item in range(run)
  %c${item} = arith.constant ${item} : i64
  %wanted${item} = arith.addi %first, %c${item} : i64
  %index${item} = arith.minui %wanted${item}, %last : i64
  %item${item} = func.call @load_${array.name}(${array.view.names}, %index${item}) : (${array.view.types}, i64) -> ${array.bits}
//# endfor
  %run = vector.from_elements %item${range(run) | join(", %item")} : ${vector}
  return %run : ${vector}
}

func.func private @load_whole_${array.name}(${array.view.declared}, %first: i64, %last: i64) -> ${vector} {
//# if rank
  %item = func.call @load_${array.name}(${array.view.names}, %first) : (${array.view.types}, i64) -> ${array.bits}
  %run = vector.from_elements %item : ${vector}
//# else
  %at = llvm.getelementptr %${array.name}[%first] : (!global, i64) -> !global, ${array.bits}
//# set loaded = "vector<" ~ run * array.size // 4 ~ "xi32>" if run * array.size >= 4 else vector
  %words = llvm.load %at <alignment = ${array.size * alignment}${load_hint}> : !global -> ${loaded}
  %run = vector.bitcast %words : ${loaded} to ${vector}
//# endif
  return %run : ${vector}
}

//# endfor
// Without this, the compiler moves the later loads down among the ranking to save registers.
func.func private @scheduling_fence() {
//# if driver == "hip"
  rocdl.sched.barrier none
//# else
  %all_lanes = arith.constant -1 : i32
  llvm.call_intrinsic "llvm.nvvm.bar.warp.sync"(%all_lanes) : (i32) -> ()
//# endif
  return
}

// Loads the %valid items from %start on, and stages them in %stage. Gives their sums.
//# for kind, batch in [("whole", rows_in_flight), ("ragged", 1)]
func.func private @load_and_stage_${kind}(${reading.declared}, %stage: !shared, %start: i64, %valid: i32) -> (${sums.types}) {
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i64
  %run = arith.constant ${run} : i32
  %batch = arith.constant ${batch * wave * run} : i32
  %nothing = arith.constant ${nothing} : !partial
  %is_whole = arith.constant ${"true" if kind == "whole" else "false"}
  %last = arith.subi %n, %one : i64
  %lane = func.call @lane() : () -> i32
  %own = arith.muli %lane, %run : i32
//# if key
  %after_one = arith.maxui %start, %one : i64
  %preceding = arith.subi %after_one, %one : i64
  %first_key = func.call @load_in0(${key.view.names}, %preceding) : (${key.view.types}, i64) -> ${key.bits}
//# endif
  %final:${carried | length} = scf.for %done = %zero to %valid step %batch iter_args(
      ${% for name, type in carried %}${name} = ${"%first_key" if name == "%key" else "%nothing"}${"" if loop.last else ", "}${% endfor %}) -> (${carried.types}) : i32 {
    %position = arith.addi %done, %own : i32
    %position64 = arith.extui %position : i32 to i64
    %index = arith.addi %start, %position64 : i64
    // All of a batch's loads are under way before the first is needed.
//# for row in range(batch)
    %skip${row} = arith.constant ${row * wave * run} : i64
    %index${row} = arith.addi %index, %skip${row} : i64
//# for array in inputs
    %${array.name}_row${row} = func.call @load_${kind}_${array.name}(${array.view.names}, %index${row}, %last)
        : (${array.view.types}, i64, i64) -> vector<${run}x${array.bits}>
//# endfor
//# endfor
//# if batch > 1
    func.call @scheduling_fence() : () -> ()
//# endif
//# for row in range(batch)
    %ahead${row} = arith.trunci %skip${row} : i64 to i32
    %position${row} = arith.addi %position, %ahead${row} : i32
    %after${row}:${carried | length} = func.call @stage_row(%stage, %index${row}, %position${row}, %valid, %is_whole,
        ${% for array in inputs %}%${array.name}_row${row}, ${% endfor %}${scalars.names ~ ", " if scalars}${carried.names if loop.first else carried.results("%after" ~ (row - 1))})
        : (!shared, i64, i32, i32, i1, ${(runs + scalars + carried).types}) -> (${carried.types})
//# endfor
    scf.yield ${carried.results("%after" ~ (batch - 1))} : ${carried.types}
  } {loop_annotation = #rolled}
  return ${sums.results("%final")} : ${sums.types}
}

//# endfor
