// A variant of an elementwise kernel for transposes or short rows: one linalg.generic over views of its arrays.
// They arrive as in kernel.mlir. A transposed input is viewed in its own order, and its indexing map turns it round.

//# import "interface.mlir" as interface
//# set axes = range(rank) | list
//# set workload = "%extent" ~ axes | join(", %extent")
//# macro extents(name)
//# for axis in axes
      %${name}${axis} = arith.index_castui %size${axis} : i32 to index
//# endfor
//# endmacro
stream.executable private @${name}_code attributes {wavesmith.variant = "${name}"} {
  stream.executable.export public @${name} workgroups(${workload | replace(",", ": index,")}: index) -> (index, index, index) {
    %x, %y, %z = iree_tensor_ext.dispatch.workgroup_count_from_slice(${workload})
    stream.return %x, %y, %z : index, index, index
  }
  builtin.module {
    func.func @${name}(
${interface.parameters(arrays, words)}) {
${interface.memories(arrays)}
${extents("given")}
//# for axis in axes
      %extent${axis} = iree_tensor_ext.dispatch.workload.ordinal %given${axis}, ${axis} : index
//# endfor
      // This lists for the script all that the math depends on. IREE would drop or refuse a plainer op before then.
      iree_codegen.ukernel.generic "operands"
          ins(${workload}, ${words | map("first") | join(", ")} : ${"index, " * rank}${words | map("last") | join(", ")})
          outs(%${arrays | map(attribute="name") | join("_memory, %")}_memory : ${arrays | map(attribute="memory") | join(", ")})
      %dense${rank - 1} = arith.constant 1 : index
//# for axis in axes[:-1] | reverse
      %dense${axis} = arith.muli %dense${axis + 1}, %extent${axis + 1} : index
//# endfor
//# for array in arrays
//# set a = "%" ~ array.name
      ${a}_first = arith.index_cast ${a}_offset : i32 to index
//# for axis in array.given_strides
      ${a}_step${axis} = arith.index_cast ${a}_stride${axis} : i32 to index
//# endfor
      ${a}_view = memref.reinterpret_cast ${a}_memory to offset: [${a}_first],
          sizes: [%extent${array.axes | join(", %extent")}], strides: [${array.strides | join(", ")}]
          : ${array.memory} to ${array.view}
//# if array in inputs
      ${a} = iree_codegen.load_from_buffer ${a}_view ${"{reused} " * array.is_reused}: ${array.view} -> ${array.whole}
//# else
      ${a} = tensor.empty(${workload}) : ${array.whole}
//# endif
//# endfor
      %results:${outputs | length} = linalg.generic {
          indexing_maps = [
//# for array in arrays
              affine_map<(d${axes | join(", d")}) -> (d${array.axes | join(", d")})>${"]," if loop.last else ","}
//# endfor
          iterator_types = [${(['"parallel"'] * rank) | join(", ")}]}
//# for keyword, group in [("ins", inputs), ("outs", outputs)]
          ${keyword}(%${group | map(attribute="name") | join(", %")} : ${group | map(attribute="whole") | join(", ")})
//# endfor
      {
      ^bb0(${arrays | map(attribute="block_argument") | join(", ")}):
//# for line in body
        ${line}
//# endfor
        linalg.yield ${results | join(", ")} : ${outputs | map(attribute="storage") | join(", ")}
      } -> (${outputs | map(attribute="whole") | join(", ")})
//# for array in outputs
      iree_codegen.store_to_buffer %results#${loop.index0}, %${array.name}_view : ${array.whole} into ${array.view}
//# endfor
      return
    }
  }
}

//# call interface.launcher(name, inputs, outputs, words, workload)
${extents("extent")}
//# endcall
