// One variant of a linear layer with 4-bit weights: its dispatch, and the function that launches it.
// Lines that start with `//#` and text inside dollar-braces are filled in by Jinja.
//
// Each array arrives as memory that starts on a 64-byte boundary, with an offset and strides in elements.
// Which lane decodes which code follows from the matrix instruction, so the body is below linalg.
//# import "interface.mlir" as interface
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
${interface.parameters(arrays, words)}) {
${interface.memories(arrays)}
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

//# call interface.launcher(name, arrays[:-1], arrays[-1:], words, "%m_index, %n_index, %batches_index")
//# for size in workload
  %${size}_index = arith.index_castui %${size}_word : i32 to index
//# endfor
//# endcall
