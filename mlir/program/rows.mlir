// An elementwise dispatch of a user's program. The workgroups are dealt out to parts, each with code of its own:
// whole blocks of vectors, the remaining vectors, and the elements at the ends of the rows.
util.func private @kernel() {
//# for line in prologue
  ${line}
//# endfor
  iree_codegen.workgroup_count_hint(${groups})
  %group = hal.interface.workgroup.id[0] : index
  %thread = gpu.thread_id x upper_bound ${threads}
//# for part in parts
  %place${loop.index0} = arith.subi %group, ${part.first_group} : index
  %is_part${loop.index0} = arith.cmpi ult, %place${loop.index0}, ${part.groups} : index
  scf.if %is_part${loop.index0} {
    %before = arith.muli %place${loop.index0}, ${part.items_per_group} : index
    %first = arith.addi %before, ${part.first_item} : index
    %item = arith.addi %first, %thread : index
    %exists = ${"arith.cmpi ult, %item, " ~ part.end_item ~ " : index" if part.end_item else "arith.constant true"}
    scf.if %exists {
//# for line in part.head
      ${line}
//# endfor
      %inside = ${"arith.andi " ~ part.inside ~ ", " ~ part.inside ~ " : i1" if part.inside else "arith.constant true"}
      scf.if %inside {
//# for line in part.body
        ${line}
//# endfor
      }
    }
  }
//# endfor
  util.return
}
