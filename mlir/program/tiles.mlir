// A matrix product of a user's program: the dispatch's own sizes and bindings, and then the tile program.
util.func private @kernel() {
//# for line in lines
  ${line}
//# endfor
  util.return
}
