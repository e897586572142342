// How a dispatch of the select family runs. Its look-back is below linalg, so the payload is already written
// for threads, from the numbers in transforms/targets/. What is left is to say how it is launched.
!op = !transform.any_op
!param = !transform.any_param

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%func: !op {transform.readonly}) {
    transform.include @launch_on_$DRIVER failures(propagate) (%func) : (!op) -> ()
    transform.yield
  }

  transform.named_sequence @launch_on_cpu(%func: !op {transform.readonly}) {
    %launch = transform.param.constant #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline> -> !param
    transform.annotate %func "translation_info" = %launch : !op, !param
    transform.yield
  }

  transform.named_sequence @launch_on_hip(%func: !op {transform.readonly}) {
    %launch = transform.param.constant #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline
        workgroup_size = [$THREADS, 1, 1] subgroup_size = $WAVE> -> !param
    transform.annotate %func "translation_info" = %launch : !op, !param
    transform.yield
  }

  transform.named_sequence @launch_on_cuda(%func: !op {transform.readonly}) {
    transform.include @launch_on_hip failures(propagate) (%func) : (!op) -> ()
    transform.yield
  }
}
