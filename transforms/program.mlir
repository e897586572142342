// Puts a kernel that was written for one dispatch of a user's program in the place of that dispatch's linalg ops.
!op = !transform.any_op
!param = !transform.any_param

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%func: !op {transform.readonly}) {
    // The kernel holds the dispatch's math, so it must never stand in for another dispatch of the same name.
    %module = transform.get_parent_op %func : (!op) -> !op
    transform.iree.match.regions %module : !op {
      $DISPATCH
    } loc("this dispatch has changed since its schedule was exported")

    // No transform erases an op that has operands. The old body goes once it follows a return.
    %bindings = transform.structured.match ops{["hal.interface.binding.subspan"]} in %func : (!op) -> !op
    %several = transform.merge_handles %bindings, %bindings : !op
    %first, %rest = transform.split_handle %several overflow_result = 1 : (!op) -> (!op, !op)
    %kernel = transform.util.lookup_nearest_symbol_from_self @kernel : !op
    transform.util.cast_and_call inline_call %kernel before %first : (!op, !op) -> ()
    %return = transform.util.lookup_nearest_symbol_from_self @return : !op
    transform.util.cast_and_call inline_call %return before %first : (!op, !op) -> ()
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
