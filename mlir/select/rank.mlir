// The sum of %own over the lanes below this one, and over all lanes.
func.func private @rank(%own: !partial) -> (!partial, !partial) {
//# if op == "cumsum"
  %lane = func.call @lane() : () -> i32
//# for step in range(wave.bit_length() - 1)
//# set sum = "%own" if loop.first else "%through" ~ (step - 1)
  %distance${step} = arith.constant ${2 ** step} : i32
  %source${step} = func.call @lane_below(%distance${step}) : (i32) -> i32
  %theirs${step} = func.call @from_lane_${partial}(${sum}, %source${step}) : (!partial, i32) -> !partial
  %both${step} = ${add} %theirs${step}, ${sum} : !partial
  %exists${step} = arith.cmpi uge, %lane, %distance${step} : i32
  %through${step} = arith.select %exists${step}, %both${step}, ${sum} : !partial
//# endfor
//# set through = "%through" ~ (wave.bit_length() - 2)
  // Subtracting %own would turn an infinity into NaN.
  %nothing = arith.constant ${nothing} : !partial
  %last_lane = arith.constant ${wave - 1} : i32
  %shifted = func.call @from_lane_${partial}(${through}, %source0) : (!partial, i32) -> !partial
  %below = arith.select %exists0, %shifted, %nothing : !partial
  %all = func.call @from_lane_${partial}(${through}, %last_lane) : (!partial, i32) -> !partial
  return %below, %all : !partial, !partial
//# else
  // A count has few bits, and a vote on each is quicker than a scan.
  %below0 = arith.constant 0 : i32
  %all0 = arith.constant 0 : i32
//# for bit in range(run.bit_length())
  %weight${bit} = arith.constant ${2 ** bit} : i32
  %bit${bit} = arith.andi %own, %weight${bit} : i32
  %is_set${bit} = arith.cmpi eq, %bit${bit}, %weight${bit} : i32
  %votes${bit}:2 = func.call @count_votes(%is_set${bit}) : (i1) -> (i32, i32)
//# for sum in ["below", "all"]
  %${sum}_worth${bit} = arith.muli %votes${bit}#${loop.index0}, %weight${bit} : i32
  %${sum}${bit + 1} = arith.addi %${sum}${bit}, %${sum}_worth${bit} : i32
//# endfor
//# endfor
  return %below${run.bit_length()}, %all${run.bit_length()} : i32, i32
//# endif
}

// Ranks one row and puts it in the wave's own LDS, which needs nothing from any other wave.
// Kept items fill that from the front, and a partition's rejected ones from the back.
// The lane's run starts at item %index of the input, which is item %position of the wave's.
func.func private @stage_row(%stage: !shared, %index: i64, %position: i32, %valid: i32, %is_whole: i1,
    ${(runs + scalars + carried).declared}) -> (${carried.types}) {
  %nothing = arith.constant ${nothing} : !partial
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
//# for item in range(run)
//# for array in inputs
  %${array.name}_${item} = vector.extract %${array.name}_run[${item}] : ${array.bits} from vector<${run}x${array.bits}>
//# endfor
//# endfor
//# if key
  // Lane 0 receives this row's last key, which it needs for the next row.
  %neighbour = func.call @lane_below(%one) : (i32) -> i32
  %next_key = func.call @from_lane_${key.bits}(%in0_${run - 1}, %neighbour) : (${key.bits}, i32) -> ${key.bits}
  %lane = func.call @lane() : () -> i32
  %is_first_lane = arith.cmpi eq, %lane, %zero : i32
  %previous = arith.select %is_first_lane, %key, %next_key : ${key.bits}
  %origin = arith.constant 0 : i64
  %is_origin = arith.cmpi eq, %index, %origin : i64
  %false = arith.constant false
//# endif
//# for item in range(run)
  %c${item} = arith.constant ${item} : i32
  %position${item} = arith.addi %position, %c${item} : i32
  %fits${item} = arith.cmpi ult, %position${item}, %valid : i32
  %exists${item} = arith.ori %is_whole, %fits${item} : i1
  %terms${item}:${sums | length} = func.call @terms(${% for array in inputs %}%${array.name}_${item}${"" if loop.last else ", "}${% endfor %}
      ${%- if key %}, ${"%in0_" ~ (item - 1) ~ ", %false" if item else "%previous, %is_origin"}${% endif %}${", " ~ scalars.names if scalars})
      : (${term_arguments.types}) -> (${sums.types})
//# for sum in range(sums | length)
  %term${sum}_${item} = arith.select %exists${item}, %terms${item}#${sum}, %nothing : !partial
  %own${sum}_${item} = ${add} ${"%own" ~ sum ~ "_" ~ (item - 1) if item else "%nothing"}, %term${sum}_${item} : !partial
//# endfor
//# endfor
//# for sum in range(sums | length)
  %ranked${sum}:2 = func.call @rank(%own${sum}_${run - 1}) : (!partial) -> (!partial, !partial)
  %rank${sum}_0 = ${add} %sum${sum}, %ranked${sum}#0 : !partial
  %next_sum${sum} = ${add} %sum${sum}, %ranked${sum}#1 : !partial
//# endfor

//# if op == "cumsum"
//# for item in range(run)
  %through${item} = ${add} %rank0_0, %own0_${item} : !partial
//# endfor
  %run = vector.from_elements %through${range(run) | join(", %through")} : vector<${run}x${partial}>
  %at = llvm.getelementptr %stage[%position] : (!shared, i32) -> !shared, !partial
  llvm.store %run, %at <alignment = ${run * staged[0].size}> : vector<${run}x${partial}>, !shared
//# else
  %back = arith.constant ${span - 1} : i32
  %span = arith.constant ${span} : i32
//# for item in range(run)
//# for sum in range(sums | length)
  %takes${sum}_${item} = arith.cmpi ne, %term${sum}_${item}, %zero : i32
  %rank${sum}_${item + 1} = arith.addi %rank${sum}_${item}, %term${sum}_${item} : i32
//# endfor
//# if op == "partition"
  // Items past the end count as rejected. They come last, and are never written out.
  %mirrored${item} = arith.subi %back, %position${item} : i32
  %other0_${item} = arith.addi %mirrored${item}, %rank0_${item} : i32
//# if sums | length == 2
  %rejected${item} = arith.addi %other0_${item}, %rank1_${item} : i32
  %second${item} = arith.addi %span, %rank1_${item} : i32
  %other1_${item} = arith.select %takes1_${item}, %second${item}, %rejected${item} : i32
//# endif
  %slot${item} = arith.select %takes0_${item}, %rank0_${item}, %other${sums | length - 1}_${item} : i32
  func.call @stage_item(%stage, %slot${item}, ${% for column in staged %}%${column.source}_${item}${"" if loop.last else ", "}${% endfor %})
      : (!shared, i32, ${staged | map(attribute="type") | join(", ")}) -> ()
//# else
//# if op == "nonzero"
  %where_${item} = arith.trunci %position${item} : i32 to i16
//# endif
  scf.if %takes0_${item} {
    func.call @stage_item(%stage, %rank0_${item}, ${% for column in staged %}%${column.source}_${item}${"" if loop.last else ", "}${% endfor %})
        : (!shared, i32, ${staged | map(attribute="type") | join(", ")}) -> ()
  }
//# endif
//# endfor
//# endif
  return ${carried.names | replace("%", "%next_")} : ${carried.types}
}

//# if op != "cumsum"
func.func private @stage_item(%stage: !shared, %slot: i32${% for column in staged %}, %${column.source}: ${column.type}${% endfor %}) {
//# for column in staged
  %column${loop.index0} = llvm.getelementptr %stage[${column.offset}] : (!shared) -> !shared, i8
  %at${loop.index0} = llvm.getelementptr %column${loop.index0}[%slot] : (!shared, i32) -> !shared, ${column.type}
  llvm.store %${column.source}, %at${loop.index0} <alignment = ${column.size}> : ${column.type}, !shared
//# endfor
  return
}

//# endif
