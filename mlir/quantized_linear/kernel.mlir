// One variant of a linear layer with 4-bit weights: its dispatch, and the function that launches it.
// Lines that start with `//#` and text inside dollar-braces are filled in by Jinja.
//
// Each array arrives as memory that starts on a 64-byte boundary, with an offset and strides in elements.
// Which lane decodes which code follows from the matrix instruction, so the body is below linalg.
//# set out = arrays[-1]
//# set workload = ["m", "n", "batches"]

stream.executable private @${name}_code {
  stream.executable.export public @${name} workgroups(%m: index, %n: index, %batches: index) -> (index, index, index) {
    %x, %y, %z = iree_tensor_ext.dispatch.workgroup_count_from_slice(%m, %n, %batches)
    stream.return %x, %y, %z : index, index, index
  }
  builtin.module {
//# for symbol, entries in tables.items()
    memref.global "private" constant @${symbol} : memref<${entries | length}xi32> = dense<${entries}>
//# endfor

    func.func @${name}(
//# for array in arrays
        %${array.name}_binding: !stream.binding,
//# endfor
        %${words | map("join", ": ") | join(", %")}) {
      %origin = arith.constant 0 : index
      %whole = arith.constant 2147483647 : index
//# for array in arrays
      %${array.name}_memory = stream.binding.subspan %${array.name}_binding[%origin] : !stream.binding -> ${array.memory}{%whole}
//# endfor
//# for size in workload
      %${size}_index = arith.index_castui %${size}_word : i32 to index
      %${size}_ordinal = iree_tensor_ext.dispatch.workload.ordinal %${size}_index, ${loop.index0} : index
      %${size} = arith.index_castui %${size}_ordinal : index to i32
//# endfor
//# for line in lines
      ${line}
//# endfor
      return
    }
  }
}

func.func @${name}(
//# for array in arrays
    %${array.name}: ${array.tensor}${" {iree.abi.output = 0 : index}" if loop.last},
//# endfor
    %${words | map("join", ": ") | join(", %")}) -> ${out.tensor} {
  %origin = arith.constant 0 : index
//# for array in arrays
  %${array.name}_room = tensor.dim %${array.name}, %origin : ${array.tensor}
//# endfor
//# for size in workload
  %${size}_index = arith.index_castui %${size}_word : i32 to index
//# endfor
  %written = flow.dispatch @${name}_code::@${name}[%m_index, %n_index, %batches_index](
      %${arrays | map(attribute="name") | join(", %")}, %${words | map("first") | join(", %")}) : (
//# for array in arrays
      ${array.tensor}{%${array.name}_room},
//# endfor
      ${words | map("last") | join(", ")}) -> %out{%out_room}
  return %written : ${out.tensor}
}
