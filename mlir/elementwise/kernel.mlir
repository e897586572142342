// One variant of an elementwise kernel: a dispatch, and the function that launches it.
// Lines that start with `//#` and text inside dollar-braces are filled in by Jinja.
//
// Each array arrives as memory that starts on a 64-byte boundary, with an offset and strides in elements.
// Those are 32 bits wide: the caller splits a larger problem into several calls.

//# import "interface.mlir" as interface
// The attribute keeps IREE from merging variants that only their schedules tell apart.
stream.executable private @${name}_code attributes {wavesmith.variant = "${name}"} {
  stream.executable.export public @${name} workgroups(%iterations: index) -> (index, index, index) {
    %x, %y, %z = iree_tensor_ext.dispatch.workgroup_count_from_slice(%iterations)
    stream.return %x, %y, %z : index, index, index
  }
  builtin.module {
    func.func @${name}(
${interface.parameters(arrays, words)}) {
${interface.memories(arrays)}
      %run = arith.constant ${run} : i32
//# include "elementwise/iterations.mlir"
      %bounded = util.assume.int %count<umin = 1, umax = 1073741824> : index
      %iterations = iree_tensor_ext.dispatch.workload.ordinal %bounded, 0 : index
//# include "elementwise/line.mlir" if rank == 1 else "elementwise/runs.mlir"
      return
    }
  }
}

//# call interface.launcher(name, inputs, outputs, words, "%count")
      %run = arith.constant ${run} : i32
//# include "elementwise/iterations.mlir"
//# endcall
