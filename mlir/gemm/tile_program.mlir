util.func private @tile_program(
//# for argument in arguments
      ${argument.name}: ${argument.type}${"" if loop.last else ","}
//# endfor
  ) -> ${result} {
//# for line in lines
    ${line}
//# endfor
    %written = iree_codegen.load_from_buffer ${out.name} : ${out.type} -> ${result}
    util.return %written : ${result}
  }
