// Puts a kernel that was written for one dispatch of a user's program in the place of that dispatch's linalg ops.
!op = !transform.any_op
!param = !transform.any_param

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%func: !op {transform.consumed}) {
    // The kernel holds the dispatch's math, so it must never stand in for another dispatch of the same name.
    %module = transform.get_parent_op %func : (!op) -> !op
    transform.iree.match.regions %module : !op {
      $DISPATCH
    } loc("this dispatch has changed since its schedule was exported")

    %kernel = transform.util.lookup_nearest_symbol_from_self @kernel : !op
    %done = transform.include @stand_in_on_$PROCESSOR failures(propagate) (%func, %kernel) : (!op, !op) -> !op
    %launch = transform.param.constant #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline
        workgroup_size = [$THREADS, 1, 1] subgroup_size = $WAVE, {llvm_func_attrs = {$LLVM_ATTRIBUTES}}> -> !param
    transform.annotate %done "translation_info" = %launch : !op, !param
    transform.yield
  }

  // No transform erases an op that has operands. The old body goes once it follows a return.
  transform.named_sequence @stand_in_on_gpu(%func: !op {transform.consumed}, %kernel: !op {transform.readonly}) -> !op {
    %first = transform.include @first_binding failures(propagate) (%func) : (!op) -> !op
    transform.util.cast_and_call inline_call %kernel before %first : (!op, !op) -> ()
    %return = transform.util.lookup_nearest_symbol_from_self @return : !op
    transform.util.cast_and_call inline_call %return before %first : (!op, !op) -> ()
    transform.apply_patterns to %func { transform.apply_patterns.canonicalization } : !op
    %done = transform.apply_registered_pass "cse" to %func : (!op) -> !op
    transform.yield %done : !op
  }

  // A CPU's dispatch cannot return early. Its kernel gives empty tensors for the results, whose stores then go.
  transform.named_sequence @stand_in_on_cpu(%func: !op {transform.consumed}, %kernel: !op {transform.readonly}) -> !op {
    %first = transform.include @first_binding failures(propagate) (%func) : (!op) -> !op
    %stores = transform.structured.match ops{["iree_tensor_ext.dispatch.tensor.store"]} in %func : (!op) -> !op
    %results = transform.get_operand %stores[0] : (!op) -> !transform.any_value
    transform.util.cast_and_call inline_call %kernel -> %results before %first : (!op, !transform.any_value, !op) -> ()
    %live = transform.apply_registered_pass "canonicalize" to %func : (!op) -> !op
    %bound = transform.apply_registered_pass "iree-codegen-bufferize-dispatch-tensor-load-store" to %live : (!op) -> !op
    %in_place = transform.apply_registered_pass "iree-eliminate-empty-tensors" to %bound : (!op) -> !op
    %done = transform.apply_registered_pass "iree-codegen-iree-comprehensive-bufferize" to %in_place : (!op) -> !op
    transform.yield %done : !op
  }

  transform.named_sequence @first_binding(%func: !op {transform.readonly}) -> !op {
    %bindings = transform.structured.match ops{["hal.interface.binding.subspan"]} in %func : (!op) -> !op
    %several = transform.merge_handles %bindings, %bindings : !op
    %first, %rest = transform.split_handle %several overflow_result = 1 : (!op) -> (!op, !op)
    transform.yield %first : !op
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
