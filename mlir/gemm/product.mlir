//# macro maps(loops, arrays)
indexing_maps = [${% for array in arrays %}${", " * (not loop.first)}affine_map<(${loops | join(", ")}) -> (${array.dimensions | join(", ")})>${% endfor %}]${% endmacro %}
//# macro elements(arrays)
${% for array in arrays %}%${array.name}_element: ${array.storage}, ${% endfor %}${% endmacro %}
//# set out = dispatch.out
//# set sums_tensor = out.tensor.rpartition("x")[0] ~ "x" ~ sums ~ ">"
//# set summed = dispatch.factors[0].dimensions | reject("in", out.dimensions) | list
//# for array in dispatch.factors + dispatch.operands
      %${array.name} = iree_codegen.load_from_buffer %${array.name}_view : ${array.view} -> ${array.tensor}
//# endfor
      %zero = arith.constant ${"0.0" if sums == "f32" else "0"} : ${sums}
      %no_sums = tensor.empty(${out.open_sizes}) : ${sums_tensor}
      %zeros = linalg.fill ins(%zero : ${sums}) outs(%no_sums : ${sums_tensor}) -> ${sums_tensor}
      %sums = linalg.generic {
          ${maps(out.dimensions | list + summed, dispatch.factors + (out,))},
          iterator_types = ["parallel", "parallel", "parallel"${', "reduction"' * summed | length}]}
          ins(%${dispatch.factors | map(attribute="name") | join(", %")} : ${dispatch.factors | map(attribute="tensor") | join(", ")})
          outs(%zeros : ${sums_tensor}) {
      ^bb0(${elements(dispatch.factors)}%sum: ${sums}):
//# set kind = "f" if sums == "f32" else "i"
//# if dispatch.kind == "finish"
//# set term = "%partial_element"
//# else
//# set lines, values = decoded(dispatch)
//# for line in lines
        ${line}
//# endfor
        %product = arith.mul${kind} ${values[0][0].name}, ${values[1][0].name} : ${sums}
//# set term = "%product"
//# if values[0][1:]
        %second = arith.mulf ${values[0][1].name}, ${values[1][1].name} : f32
        %both = arith.addf %product, %second : f32
//# set term = "%both"
//# endif
//# if values[2:]
        %scale = arith.mulf ${values[2][0].name}, ${values[3][0].name} : f32
        %scaled = arith.mulf ${term}, %scale : f32
//# set term = "%scaled"
//# endif
//# endif
        %more = arith.add${kind} %sum, ${term} : ${sums}
        linalg.yield %more : ${sums}
      } -> ${sums_tensor}
      %no_result = tensor.empty(${out.open_sizes}) : ${out.tensor}
      %result = linalg.generic {
          ${maps(out.dimensions, (out,) + dispatch.operands + (out,))},
          iterator_types = ["parallel", "parallel", "parallel"]}
          ins(%${(["sums"] + dispatch.operands | map(attribute="name") | list) | join(", %")} :
              ${([sums_tensor] + dispatch.operands | map(attribute="tensor") | list) | join(", ")})
          outs(%no_result : ${out.tensor}) {
      ^bb0(%sum: ${sums}, ${elements(dispatch.operands)}%unused: ${out.storage}):
//# set lines, result = epilogue(dispatch)
//# for line in lines
        ${line}
//# endfor
        linalg.yield ${result} : ${out.storage}
      } -> ${out.tensor}
      iree_codegen.store_to_buffer %result, %${out.name}_view : ${out.tensor} into ${out.view}
