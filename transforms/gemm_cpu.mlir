// How a matrix product runs on the CPU: IREE's own tiling.
!op = !transform.any_op

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%dispatch: !op {transform.readonly}) {
    transform.yield
  }
}
