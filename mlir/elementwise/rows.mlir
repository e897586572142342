// The kernel that takes the place of an elementwise dispatch's linalg. The workgroups are dealt out to parts, each with
// code of its own: tiles or whole blocks of vectors, the remaining vectors, and the elements at the edges.
util.func private @kernel(${% for each in arguments %}${", " * (not loop.first)}${each}: ${each.type}${% endfor %}) {
//# for line in prologue
  ${line}
//# endfor
  iree_codegen.workgroup_count_hint(${groups})
//# set id = "" if index == "index" else "_id"
  %group${id} = hal.interface.workgroup.id[0] : index
  %thread${id} = gpu.thread_id x upper_bound ${threads}
//# if id
  %group = arith.index_castui %group_id : index to ${index}
  %thread = arith.index_castui %thread_id : index to ${index}
//# endif
//# for part in parts
  %place${loop.index0} = arith.subi %group, ${part.first_group} : ${index}
  %is_part${loop.index0} = arith.cmpi ult, %place${loop.index0}, ${part.groups} : ${index}
  scf.if %is_part${loop.index0} {
    %place = arith.subi %group, ${part.first_group} : ${index}
    %before = arith.muli %place, ${part.items_per_group} : ${index}
    %first = arith.addi %before, ${part.first_item} : ${index}
    %item = arith.addi %first, %thread : ${index}
    %exists = ${"arith.cmpi ult, %item, " ~ part.end_item ~ " : " ~ index if part.end_item else "arith.constant true"}
    scf.if %exists {
//# for line in part.body
      ${line}
//# endfor
    }
  }
//# endfor
  util.return
}
