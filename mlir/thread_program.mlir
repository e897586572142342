// A dispatch that is one thread's program, and the function that launches it.
// Lines that start with `//#` and text inside dollar-braces are filled in by Jinja.
//
// Each array arrives as memory that starts on a 64-byte boundary, with an offset and strides in elements.
// Which lane holds which value follows from the matrix instruction or the format, so the body is below linalg.
//# import "interface.mlir" as interface
//# set arrays = inputs + outputs

stream.executable private @${name}_code {
  stream.executable.export public @${name} workgroups(%${workload | join(": index, %")}: index) -> (index, index, index) {
    %grid:3 = iree_tensor_ext.dispatch.workgroup_count_from_slice(%${workload | join(", %")})
    stream.return %grid#0, %grid#1, %grid#2 : index, index, index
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

//# call interface.launcher(name, inputs, outputs, words, "%" ~ workload | join("_index, %") ~ "_index")
//# for size in workload
  %${size}_index = arith.index_castui %${size}_word : i32 to index
//# endfor
//# endcall
