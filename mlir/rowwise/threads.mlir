util.func private @kernel(${arguments | join(", ")}) -> i1 {
//# for line in lines
    ${line}
//# endfor
    %is_unscheduled = arith.constant false
    util.return %is_unscheduled : i1
  }
