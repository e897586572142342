// One dispatch of a row-wise kernel, and the function that launches it. It may hold several independent expressions.
// Lines that start with `//#` and text inside dollar-braces are filled in by Jinja.
//
// Each array arrives as memory that starts on a 64-byte boundary, with an offset and strides in elements.
//# import "interface.mlir" as interface
// The attribute keeps IREE from merging dispatches that only their schedules tell apart.
stream.executable private @${name}_code attributes {wavesmith.variant = "${name}"} {
  stream.executable.export public @${name} workgroups(%groups: index) -> (index, index, index) {
    %one = arith.constant 1 : index
    stream.return %groups, %one, %one : index, index, index
  }
  builtin.module {
    func.func @${name}(
${interface.parameters(inputs + outputs, words)}) {
${interface.memories(inputs + outputs)}
      // A script that stands a kernel in for this block makes the condition false. It finds what the dispatch is given
      // by the block's first op.
      %is_unscheduled = llvm.inline_asm "", "=r" : () -> i1
      scf.if %is_unscheduled {
      iree_codegen.ukernel.generic "given"
          outs(%${(inputs + outputs) | map(attribute="name") | join("_memory, %")}_memory : ${(inputs + outputs) | map(attribute="memory") | join(", ")})
          (${words | map("first") | join(", ")} : ${words | map("last") | join(", ")})
//# for part in parts
//# include "rowwise/expression.mlir"
//# endfor
      }
      return
    }
  }
}

//# call interface.launcher(name, inputs, outputs, words, "%all" ~ parts | length)
  %all0 = arith.constant 0 : index
//# for part in parts
  %own${loop.index} = arith.index_castui %${part.prefix}groups : i32 to index
  %all${loop.index} = arith.addi %all${loop.index0}, %own${loop.index} : index
//# endfor
//# endcall
