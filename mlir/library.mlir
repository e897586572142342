// The transform library of a module with several dispatches: each takes a filled script of its own.
!op = !transform.any_op

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%func: !op {transform.readonly}) {
    // All matching comes first, because a script uses its function up.
//# for name in names
    %match${loop.index0} = transform.structured.match attributes {sym_name = ${name}} in %func : (!op) -> !op
//# endfor
//# for name in names
    transform.foreach %match${loop.index0} : !op {
    ^bb0(%each: !op):
      transform.include @script${loop.index0}::@entry failures(propagate) (%each) : (!op) -> ()
    }
//# endfor
    transform.yield
  }
//# for module in modules
  ${module}
//# endfor
}
