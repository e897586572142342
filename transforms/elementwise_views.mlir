// How an elementwise variant for transposes or short rows runs.
// Its linalg gives way to the kernel that was written from it, with the schedule's numbers.
!op = !transform.any_op
!param = !transform.any_param
!value = !transform.any_value

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%func: !op {transform.readonly}) {
    %listed = transform.structured.match ops{["iree_codegen.ukernel.generic"]} in %func : (!op) -> !op
    %arguments = transform.get_operand %listed[all] : (!op) -> !value
    %kernel = transform.util.lookup_nearest_symbol_from_self @kernel : !op
    transform.util.cast_and_call inline_call %kernel(%arguments) before %listed : (!op, !value, !op) -> ()

    // No transform erases an op that has operands. The old body goes once it follows a return.
    %return = transform.util.lookup_nearest_symbol_from_self @return : !op
    transform.util.cast_and_call inline_call %return before %listed : (!op, !op) -> ()
    transform.apply_patterns to %func { transform.apply_patterns.canonicalization } : !op
    transform.apply_cse to %func : !op
    %launch = transform.param.constant #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline
        workgroup_size = [$THREADS, 1, 1] subgroup_size = $WAVE> -> !param
    transform.annotate %func "translation_info" = %launch : !op, !param
    transform.yield
  }

  util.func private @return() {
    scf.execute_region {
      llvm.call_intrinsic "llvm.donothing"() : () -> ()
      cf.br ^leave
    ^leave:
      llvm.return
    }
    util.return
  }

  $KERNEL
}
