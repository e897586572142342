//# set values = "tensor<" ~ tiling.run ~ "x" ~ x.storage ~ ">"
//# set codes = "tensor<" ~ tiling.run ~ "xi32>"
//# set loose = "vector<" ~ tiling.run ~ "xi32>"
    func.func private @read_scale(%stored: ${absmax.storage}
        ${", %outer: f32, %center: f32, %nested_table: tensor<?xf32>" if spec.nested}) -> (f32, f32) {
      ${code.scale.lines | join("\n      ")}
      return ${code.scale.results} : f32, f32
    }

    func.func private @decode(%packed: ${data.words}, %shrink: f32, %scale: f32, %table: tensor<?xf32>) -> ${x.words} {
      // Each code takes a copy of its word, and shifts itself down.
      %copies = vector.shuffle %packed, %packed ${word_of} : ${data.words}, ${data.words}
//# if data.run < 4
      %wide = arith.extui %copies : vector<${tiling.run}xi16> to ${loose}
//# endif
      %shifts = arith.constant dense<${shifts}> : ${loose}
      %mask = arith.constant dense<${2 ** spec.format.bits - 1}> : ${loose}
      %lowered = arith.shrui ${"%wide" if data.run < 4 else "%copies"}, %shifts : ${loose}
      %loose = arith.andi %lowered, %mask : ${loose}
      %origin = arith.constant 0 : index
      %no_codes = tensor.empty() : ${codes}
      %codes = vector.transfer_write %loose, %no_codes[%origin] : ${loose}, ${codes}

      %empty = tensor.empty() : ${values}
      %values = linalg.generic {
          indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
          ins(%codes : ${codes}) outs(%empty : ${values}) {
      ^bb0(%code: i32, %unwritten: ${x.storage}):
        ${code.decode.lines | join("\n        ")}
        linalg.yield ${code.decode.results} : ${x.storage}
      } -> ${values}
      %unused = ub.poison : ${x.storage}
      %run = vector.transfer_read %values[%origin], %unused : ${values}, ${x.vector}
      %words = vector.bitcast %run : ${x.vector} to ${x.words}
      return %words : ${x.words}
    }
