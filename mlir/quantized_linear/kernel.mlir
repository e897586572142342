// One variant of a linear layer with 4-bit weights: its dispatch, and the function that launches it.
// Lines that start with `//#` and text inside dollar-braces are filled in by Jinja.
//
// Each array arrives as memory that starts on a 64-byte boundary, with an offset and strides in elements.
// Which lane decodes which code follows from the matrix instruction, so the body is below linalg.
//# set out = arrays[-1]

stream.executable private @${name}_code {
  stream.executable.export public @${name} workgroups(%m: index, %n: index, %batches: index) -> (index, index, index) {
    %one = arith.constant 1 : index
    %rows = arith.constant ${shape.rows} : index
    %columns = arith.constant ${shape.columns} : index
    %down = arith.ceildivui %m, %rows : index
    %across = arith.ceildivui %n, %columns : index
    %tiles = arith.muli %down, %across : index
    stream.return %tiles, %batches, %one : index, index, index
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
//# for size in ["m", "n", "batches"]
  %${size}_index = arith.index_castui %${size} : i32 to index
//# endfor
  %written = flow.dispatch @${name}_code::@${name}[%m_index, %n_index, %batches_index](
      %${arrays | map(attribute="name") | join(", %")}, %${words | map("first") | join(", %")}) : (
//# for array in arrays
      ${array.tensor}{%${array.name}_room},
//# endfor
      ${words | map("last") | join(", ")}) -> %out{%out_room}
  return %written : ${out.tensor}
}
