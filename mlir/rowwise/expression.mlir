//# set p = "%" ~ part.prefix
//# for word, type in part.extents
      ${word}_index = arith.index_cast ${word} : ${type} to index
//# endfor
//# for array in part.views
//# set a = "%" ~ array.name
      ${a}_view = memref.reinterpret_cast ${a}_memory to offset: [${a}_offset_index],
          sizes: [${array.sizes | join(", ")}], strides: [${array.strides | join(", ")}] : ${array.memory} to ${array.view}
//# if array in part.inputs
      ${a} = iree_codegen.load_from_buffer ${a}_view : ${array.view} -> ${array.tensor}
//# endif
//# endfor
      // Nothing reads this. It gives each op its loops, whichever of them its arrays have.
      ${p}frame = tensor.empty(${part.frame.open_sizes}) : ${part.frame.tensor}
//# for op in part.ops
//# set result, out = "%" ~ op.out.name, op.out
      ${result}_empty = tensor.empty(${out.open_sizes}) : ${out.tensor}
//# if op.combiner
      ${result}_identity = ${op.identity}
      ${result}_start = linalg.fill ins(${result}_identity : ${out.storage}) outs(${result}_empty : ${out.tensor}) -> ${out.tensor}
//# endif
      ${result} = linalg.generic {
          indexing_maps = [${% for array in op.operands + [out] %}${", " * (not loop.first)}affine_map<(${op.loops | join(", ")}) -> (${array.dimensions | join(", ")})>${% endfor %}],
          iterator_types = [${'"parallel", ' * (op.loops | length - 1)}"${"reduction" if op.combiner else "parallel"}"]}
//# if op.operands
          ins(%${op.operands | map(attribute="name") | join(", %")} : ${op.operands | map(attribute="tensor") | join(", ")})
//# endif
          outs(${result}_${"start" if op.combiner else "empty"} : ${out.tensor}) {
      ^bb0(${% for array in op.operands %}%${array.name}_element: ${array.storage}, ${% endfor %}%so_far: ${out.storage}):
//# for line in op.lines
        ${line}
//# endfor
//# if op.combiner
        %more = arith.${op.combiner} ${op.value}, %so_far : ${out.storage}
//# endif
        linalg.yield ${"%more" if op.combiner else op.value} : ${out.storage}
      } -> ${out.tensor}
//# if out in part.views
      iree_codegen.store_to_buffer ${result}, ${result}_view : ${out.tensor} into ${out.view}
//# endif
//# endfor
