// How a linear layer with quantized weights is launched. docs/quantized-linear.md lists the parameters.
// The payload already is one thread's program, written from the schedule's numbers.
!op = !transform.any_op
!param = !transform.any_param

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%dispatch: !op {transform.readonly}) {
    transform.include @run_on_$DRIVER failures(propagate) (%dispatch) : (!op) -> ()
    transform.yield
  }

  transform.named_sequence @run_on_cpu(%func: !op {transform.readonly}) {
    %done = transform.param.constant #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline> -> !param
    transform.annotate %func "translation_info" = %done : !op, !param
    transform.yield
  }

  transform.named_sequence @run_on_hip(%func: !op {transform.readonly}) {
    %launch = transform.param.constant #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline
        workgroup_size = [$THREADS, 1, 1] subgroup_size = $WAVE> -> !param
    transform.annotate %func "translation_info" = %launch : !op, !param
    transform.yield
  }

  transform.named_sequence @run_on_cuda(%func: !op {transform.readonly}) {
    transform.include @run_on_hip failures(propagate) (%func) : (!op) -> ()
    // Left alone, ptxas picks a register count of its own: too many to fill the SM, or so few that it spills.
    %resident = transform.param.constant $RESIDENT : i32 -> !param
    transform.annotate %func "nvvm.minctasm" = %resident : !op, !param
    transform.yield
  }
}
