//# for array in arrays
//# set a = "%" ~ array.name
//# set first = a ~ ("_offset" if rank == 1 else "_at" ~ (rank - (2 if array.access == "splat" else 1)))
//# if array.alignment > 1
      // The caller has checked this alignment; the mask tells LLVM.
      ${a}_mask = arith.constant ${0 - array.alignment} : i32
      ${a}_aligned = arith.andi ${first}, ${a}_mask : i32
//# endif
      ${a}_first = arith.index_castui ${a ~ "_aligned" if array.alignment > 1 else first} : i32 to index
//# if array.access == "strided"
      ${a}_step = arith.index_cast ${a}_stride${rank - 1} : i32 to index
//# endif
      ${a} = memref.subview ${a}_memory[${a}_first] [${1 if array.access == "splat" else extent}] [${a ~ "_step" if array.access == "strided" else 1}]
          : ${array.memory} to ${array.slice(length)}
//# endfor
      linalg.generic {
          indexing_maps = [${arrays | map(attribute="indexing_map") | join(", ")}],
          iterator_types = ["parallel"]}
//# for keyword, group in [("ins", inputs), ("outs", outputs)]
          ${keyword}(%${group | map(attribute="name") | join(", %")} :
//# for array in group
              ${array.slice(length)}${")" if loop.last else ","}
//# endfor
//# endfor
          ${"" if rank == 1 else "attrs = {run} "}{
      ^bb0(${arrays | map(attribute="block_argument") | join(", ")}):
//# for line in body
        ${line}
//# endfor
        linalg.yield ${results | join(", ")} : ${outputs | map(attribute="storage") | join(", ")}
      }
