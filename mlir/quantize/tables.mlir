//# for table in tables
//# set t = "%" ~ table.name
//# set constant = "memref<" ~ table.length ~ "xf32>"
//# set near = "memref<" ~ table.length ~ "xf32, " ~ LDS ~ ">" if is_shared else constant
//# if table.values is not none
      ${t}_${"constant" if is_shared else "near"} = memref.get_global @${name}_${table.name} : ${constant}
//# endif
//# if is_shared or table.values is none
      // Every lane looks up an entry of its own, so the table moves to where that is cheap.
      ${t}_near = memref.${"alloc" if is_shared else "alloca"}() : ${near}
      ${t}_length = arith.constant ${table.length} : index
      ${t}_step = arith.constant ${tiling.threads} : index
      scf.for %entry = %thread_id to ${t}_length step ${t}_step {
//# if table.values is none
        %number = arith.index_castui %entry : index to i32
        ${runs.element("%level", inputs | selectattr("name", "eq", table.name) | first, "%number")}
//# else
        %level = memref.load ${t}_constant[%entry] : ${constant}
//# endif
        memref.store %level, ${t}_near[%entry] : ${near}
      }
//# endif
      ${t} = iree_codegen.load_from_buffer ${t}_near : ${near} -> tensor<?xf32>
//# endfor
//# if is_shared and tables
      gpu.barrier memfence [${LDS}]
//# endif
