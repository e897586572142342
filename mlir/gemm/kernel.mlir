// One variant of a matrix product: its dispatches, and the function that launches them.
// Lines that start with `//#` and text inside dollar-braces are filled in by Jinja.
//
// Each array arrives as memory that starts on a 64-byte boundary, with an offset and strides in elements.
// With K split there are two dispatches: one sums each part of K into scratch, and one adds the parts up.
//# set is_split = dispatches | length > 1
//# set workload = ["m", "n", "batches"] + ["parts"] * is_split

//# for dispatch in dispatches
// The attribute keeps IREE from merging variants that only their schedules tell apart.
stream.executable private @${dispatch.name}_code attributes {wavesmith.variant = "${dispatch.name}"} {
  stream.executable.export public @${dispatch.name} workgroups(%${workload | join(": index, %")}: index) -> (index, index, index) {
    %x, %y, %z = iree_tensor_ext.dispatch.workgroup_count_from_slice(%${workload | join(", %")})
    stream.return %x, %y, %z : index, index, index
  }
  builtin.module {
    func.func @${dispatch.name}(
//# for array in dispatch.arrays
        %${array.name}_binding: !stream.binding,
//# endfor
        %${dispatch.words | map("join", "_word: ") | join(", %")}) {
//# include "gemm/views.mlir"
//# include "gemm/product.mlir"
      return
    }
  }
}

//# endfor
//# set results = arrays[(-2 if is_split else -1):]
func.func @${name}(
//# for array in arrays
    %${array.name}: ${array.flat}${" {iree.abi.output = %d : index}" % results.index(array) if array in results else ""},
//# endfor
    %${words | map("join", "_word: ") | join(", %")}) -> (${results | map(attribute="flat") | join(", ")}) {
  %c0 = arith.constant 0 : index
//# for array in arrays
  %${array.name}_room = tensor.dim %${array.name}, %c0 : ${array.flat}
//# endfor
//# include "gemm/sizes.mlir"
//# for dispatch in dispatches
  %${dispatch.out.name}_written = flow.dispatch @${dispatch.name}_code::@${dispatch.name}[%${workload | join("_given, %")}_given](
//# for array in dispatch.arrays
      %${array.name}${"_written" if array.name == "partial" and dispatch.kind == "finish" else ""},
//# endfor
      %${dispatch.words | map("first") | join("_word, %")}_word) : (
//# for array in dispatch.arrays
      ${array.flat}{%${array.name}_room},
//# endfor
      ${dispatch.words | map("last") | join(", ")}) -> %${dispatch.out.name}{%${dispatch.out.name}_room}
//# endfor
  return %${results | map(attribute="name") | join("_written, %")}_written : ${results | map(attribute="flat") | join(", ")}
}
