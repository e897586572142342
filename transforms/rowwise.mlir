// How reductions over rows run. docs/reductions.md lists the parameters.
// The linalg ops give way to each thread's share of them, which is written from those ops and the schedule's numbers.
!op = !transform.any_op
!param = !transform.any_param
!value = !transform.any_value

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%func: !op {transform.readonly}) {
    %mark = transform.structured.match ops{["iree_codegen.ukernel.generic"]} in %func : (!op) -> !op
    %given = transform.get_operand %mark[all] : (!op) -> !value
    %linalg = transform.get_parent_op %mark : (!op) -> !op
    %condition = transform.get_operand %linalg[0] : (!op) -> !value
    %kernel = transform.util.lookup_nearest_symbol_from_self @kernel : !op
    transform.util.cast_and_call inline_call %kernel(%given) -> %condition before %linalg : (!op, !value, !value, !op) -> ()
    transform.apply_patterns to %func { transform.apply_patterns.canonicalization } : !op
    transform.apply_cse to %func : !op
    %launch = transform.param.constant #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline
        workgroup_size = [$THREADS, 1, 1] subgroup_size = $WAVE> -> !param
    transform.annotate %func "translation_info" = %launch : !op, !param
    transform.yield
  }

  $KERNEL
}
