// How a matrix product runs. docs/gemm.md lists the parameters.
// The contraction and its epilogue give way to the tile program that the schedule's numbers describe.
!op = !transform.any_op
!param = !transform.any_param
!value = !transform.any_value

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%dispatch: !op {transform.consumed}) {
    %loads = transform.structured.match ops{["iree_codegen.load_from_buffer"]} in %dispatch : (!op) -> !op
    %store = transform.structured.match ops{["iree_codegen.store_to_buffer"]} in %dispatch : (!op) -> !op
    %inputs = transform.get_operand %loads[0] : (!op) -> !value
    %result = transform.get_operand %store[0] : (!op) -> !value
    %out = transform.get_operand %store[1] : (!op) -> !value
    %marks = transform.structured.match ops{["llvm.freeze"]} in %dispatch : (!op) -> !op
    %scalars = transform.get_result %marks[0] : (!op) -> !value
    %arguments = transform.merge_handles %inputs, %out, %scalars : !value
    %program = transform.util.lookup_nearest_symbol_from_self @tile_program : !op
    transform.util.cast_and_call inline_call %program(%arguments) -> %result before %store : (!op, !value, !value, !op) -> ()

    // The store now writes back what it finds there, so bufferization drops it.
    transform.apply_patterns to %dispatch {
      transform.apply_patterns.memref.expand_strided_metadata
      transform.apply_patterns.canonicalization
    } : !op
    %func = transform.apply_registered_pass "iree-codegen-iree-comprehensive-bufferize" to %dispatch : (!op) -> !op
    %launch = transform.param.constant #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline
        workgroup_size = [$THREADS, 1, 1] subgroup_size = $WAVE, {llvm_func_attrs = {$LLVM_ATTRIBUTES}}> -> !param
    transform.annotate %func "translation_info" = %launch : !op, !param
    transform.yield
  }

  $TILE_PROGRAM
}
