// One variant of an elementwise kernel: a dispatch, and the function that launches it.
// Lines that start with `//#` and text inside dollar-braces are filled in by Jinja.
//
// Each array arrives as memory that starts on a 64-byte boundary, with an offset and strides in elements.
// Those are 32 bits wide: the caller splits a larger problem into several calls.

// The attribute keeps IREE from merging variants that only their schedules tell apart.
stream.executable private @${name}_code attributes {wavesmith.variant = "${name}"} {
  stream.executable.export public @${name} workgroups(%iterations: index) -> (index, index, index) {
    %x, %y, %z = iree_tensor_ext.dispatch.workgroup_count_from_slice(%iterations)
    stream.return %x, %y, %z : index, index, index
  }
  builtin.module {
    func.func @${name}(
//# for array in arrays
        %${array.name}_binding: !stream.binding,
//# endfor
        ${values | map("join", ": ") | join(",\n        ")}) {
      %c0 = arith.constant 0 : index
      %whole = arith.constant 2147483647 : index
      %run = arith.constant ${run} : i32
//# for array in arrays
      %${array.name}_memory = stream.binding.subspan %${array.name}_binding[%c0] : !stream.binding -> ${array.memory}{%whole}
//# endfor
//# include "elementwise/iterations.mlir"
      %bounded = util.assume.int %count<umin = 1, umax = 1073741824> : index
      %iterations = iree_tensor_ext.dispatch.workload.ordinal %bounded, 0 : index
//# include "elementwise/line.mlir" if rank == 1 else "elementwise/runs.mlir"
      return
    }
  }
}

func.func @${name}(
//# for array in inputs
    %${array.name}: tensor<?x${array.element}>,
//# endfor
//# for array in outputs
    %${array.name}: tensor<?x${array.element}> {iree.abi.output = ${loop.index0} : index},
//# endfor
    ${values | map("join", ": ") | join(",\n    ")})
    -> (${outputs | map(attribute="tensor") | join(", ")}) {
  %c0 = arith.constant 0 : index
  %run = arith.constant ${run} : i32
//# for array in arrays
  %${array.name}_room = tensor.dim %${array.name}, %c0 : tensor<?x${array.element}>
//# endfor
//# include "elementwise/iterations.mlir"
  %results:${outputs | length} = flow.dispatch @${name}_code::@${name}[%count](
      %${arrays | map(attribute="name") | join(", %")}, ${values | map("first") | join(", ")}) : (
//# for array in arrays
      tensor<?x${array.element}>{%${array.name}_room},
//# endfor
      ${values | map("last") | join(", ")}) -> (
//# for array in outputs
      %${array.name}{%${array.name}_room}${"" if loop.last else ","}
//# endfor
  )
  return %results#${range(outputs | length) | join(", %results#")} : ${outputs | map(attribute="tensor") | join(", ")}
}
