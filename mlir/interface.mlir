// What every payload of one dispatch shares. Arrays are wavesmith.codegen.interface's bindings, and words are pairs of
// a name and a type.

// The dispatch's parameters.
//# macro parameters(arrays, words)
//# for array in arrays
        %${array.name}_binding: !stream.binding,
//# endfor
        ${words | map("join", ": ") | join(", ")}${% endmacro %}

// Each array as %NAME_memory.
//# macro memories(arrays)
      %origin = arith.constant 0 : index
      %whole = arith.constant 2147483647 : index
//# for array in arrays
      %${array.name}_memory = stream.binding.subspan %${array.name}_binding[%origin] : !stream.binding -> ${array.memory}{%whole}
//# endfor
//# endmacro

// The function that launches the dispatch. The lines of the call block must define the values in `workload`.
//# macro launcher(name, inputs, outputs, words, workload)
func.func @${name}(
//# for array in inputs
    %${array.name}: ${array.flat},
//# endfor
//# for array in outputs
    %${array.name}: ${array.flat} {iree.abi.output = ${loop.index0} : index},
//# endfor
    ${words | map("join", ": ") | join(", ")}) -> (${outputs | map(attribute="flat") | join(", ")}) {
  %origin = arith.constant 0 : index
//# for array in inputs + outputs
  %${array.name}_room = tensor.dim %${array.name}, %origin : ${array.flat}
//# endfor
${caller()}
  %results:${outputs | length} = flow.dispatch @${name}_code::@${name}[${workload}](
      %${(inputs + outputs) | map(attribute="name") | join(", %")}, ${words | map("first") | join(", ")}) : (
//# for array in inputs + outputs
      ${array.flat}{%${array.name}_room},
//# endfor
      ${words | map("last") | join(", ")}) -> (
//# for array in outputs
      %${array.name}{%${array.name}_room}${")" if loop.last else ","}
//# endfor
  return %results#${range(outputs | length) | join(", %results#")} : ${outputs | map(attribute="flat") | join(", ")}
}
//# endmacro
