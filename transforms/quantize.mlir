// How the quantize family's dispatches run. docs/quantize.md lists the parameters.
// The payload's linalg ops each work on one thread's run of values. Here they become straight-line vector code.
!op = !transform.any_op
!param = !transform.any_param
!value = !transform.any_value

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%dispatch: !op {transform.consumed}) {
    %ops = transform.structured.match ops{["linalg.generic"]} in %dispatch : (!op) -> !op
    transform.structured.vectorize %ops vectorize_nd_extract : !op
    transform.include @clean failures(propagate) (%dispatch) : (!op) -> ()
    // No tensor is left but the tables, whose lookups now read memory.
    %func = transform.apply_registered_pass "iree-codegen-iree-comprehensive-bufferize" to %dispatch : (!op) -> !op
    transform.apply_patterns to %func {
      transform.apply_patterns.vector.reorder_multi_reduction_dims lowering_strategy = innerreduction
      transform.apply_patterns.vector.multi_reduction_flattening lowering_strategy = innerreduction
      transform.apply_patterns.vector.multi_reduction_unrolling lowering_strategy = innerreduction
    } : !op
    transform.include @clean failures(propagate) (%func) : (!op) -> ()
    // Left alone, LLVM unrolls the loops over a last, partial run, at a cost in registers.
    %loops = transform.structured.match ops{["scf.for"]} in %func : (!op) -> !op
    %as_written = transform.param.constant #llvm.loop_annotation<disableNonforced = true> -> !param
    transform.annotate %loops "loop_annotation" = %as_written : !op, !param
    transform.include @run_on_$DRIVER failures(propagate) (%func) : (!op) -> ()
    transform.yield
  }

  transform.named_sequence @run_on_cpu(%func: !op {transform.readonly}) {
    %done = transform.param.constant #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline> -> !param
    transform.annotate %func "translation_info" = %done : !op, !param
    transform.yield
  }

  transform.named_sequence @run_on_hip(%func: !op {transform.readonly}) {
    transform.include @launch_waves failures(propagate) (%func) : (!op) -> ()
    %loads = transform.structured.match ops{["vector.load"]} attributes {streamed} in %func : (!op) -> !op
    %load_hint = transform.param.constant $NONTEMPORAL_LOADS -> !param
    transform.annotate %loads "nontemporal" = %load_hint : !op, !param
    %stores = transform.structured.match ops{["vector.store"]} in %func : (!op) -> !op
    %store_hint = transform.param.constant $NONTEMPORAL_STORES -> !param
    transform.annotate %stores "nontemporal" = %store_hint : !op, !param
    transform.yield
  }

  transform.named_sequence @run_on_cuda(%func: !op {transform.readonly}) {
    transform.include @launch_waves failures(propagate) (%func) : (!op) -> ()
    // IREE would spell out bf16 rounding, though the chip has an instruction for it.
    %roundings = transform.structured.match ops{["arith.truncf"]} filter_result_type = vector<${RUN}xbf16>
        in %func : (!op) -> !op
    transform.foreach %roundings : !op {
    ^bb0(%rounding: !op):
      %native = transform.util.lookup_nearest_symbol_from_self @round_to_bf16 : !op
      %wide = transform.get_operand %rounding[0] : (!op) -> !value
      %narrow = transform.get_result %rounding[0] : (!op) -> !value
      transform.util.cast_and_call inline_call %native(%wide) -> %narrow after %rounding : (!op, !value, !value, !op) -> ()
    }
    transform.yield
  }

  util.func private @round_to_bf16(%wide: vector<${RUN}xf32>) -> vector<${RUN}xbf16> {
    %narrow = llvm.fptrunc %wide : vector<${RUN}xf32> to vector<${RUN}xbf16>
    util.return %narrow : vector<${RUN}xbf16>
  }

  transform.named_sequence @launch_waves(%func: !op {transform.readonly}) {
    %launch = transform.param.constant #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline
        workgroup_size = [$THREADS, 1, 1] subgroup_size = $WAVE> -> !param
    transform.annotate %func "translation_info" = %launch : !op, !param
    transform.yield
  }

  transform.named_sequence @clean(%func: !op {transform.readonly}) {
    transform.apply_patterns to %func {
      transform.apply_patterns.canonicalization
    } : !op
    transform.apply_cse to %func : !op
    transform.yield
  }
}
