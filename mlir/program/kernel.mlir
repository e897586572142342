// The kernel of a dispatch of a user's program: its own sizes and bindings, and then each thread's code.
util.func private @kernel() -> (${results | default([]) | join(", ", "type")}) {
//# for line in lines
  ${line}
//# endfor
  util.return ${% if results is defined and results %}${results | join(", ")} : ${results | join(", ", "type")}${% endif %}
}
