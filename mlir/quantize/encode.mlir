//# set values = "tensor<" ~ tiling.run ~ "x" ~ x.element ~ ">"
//# set codes = "tensor<" ~ tiling.run ~ "xi32>"
    func.func private @as_tensor(%words: ${x.words}) -> ${values} {
      %origin = arith.constant 0 : index
      %run = vector.bitcast %words : ${x.words} to ${x.vector}
      %empty = tensor.empty() : ${values}
      %values = vector.transfer_write %run, %empty[%origin] : ${x.vector}, ${values}
      return %values : ${values}
    }

    func.func private @largest_key(%words: ${x.words}, %center: f32) -> i32 {
      %values = func.call @as_tensor(%words) : (${x.words}) -> ${values}
      %key_of_zero = arith.constant dense<${code.key_of_zero}> : tensor<i32>
      %reduced = linalg.generic {
          indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> ()>], iterator_types = ["reduction"]}
          ins(%values : ${values}) outs(%key_of_zero : tensor<i32>) {
      ^bb0(%stored: ${x.element}, %so_far: i32):
        ${code.key.lines | join("\n        ")}
        %larger = arith.maxui ${code.key.results}, %so_far : i32
        linalg.yield %larger : i32
      } -> tensor<i32>
      %unused = arith.constant 0 : i32
      %held = vector.transfer_read %reduced[], %unused : tensor<i32>, vector<i32>
      %largest = vector.extract %held[] : i32 from vector<i32>
      return %largest : i32
    }

    func.func private @block_scale(%key: i32) -> (${absmax.element}, f32, f32) {
      ${code.scale.lines | join("\n      ")}
      return ${code.scale.results} : ${absmax.element}, f32, f32
    }

    func.func private @encode(%words: ${x.words}, %center: f32, %shrink: f32, %factor: f32
                              ${", %table: tensor<?xf32>" if tables}) -> ${data.words} {
      %values = func.call @as_tensor(%words) : (${x.words}) -> ${values}
      %empty = tensor.empty() : ${codes}
      %codes = linalg.generic {
          indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
          ins(%values : ${values}) outs(%empty : ${codes}) {
      ^bb0(%stored: ${x.element}, %unwritten: i32):
        ${code.encode.lines | join("\n        ")}
        linalg.yield ${code.encode.results} : i32
      } -> ${codes}

      // Each code moves to its place in a word, and neighbours merge until the words are full.
      %origin = arith.constant 0 : index
      %unused = arith.constant 0 : i32
      %loose = vector.transfer_read %codes[%origin], %unused : ${codes}, vector<${tiling.run}xi32>
      %shifts = arith.constant dense<${shifts}> : vector<${tiling.run}xi32>
      %merged1 = arith.shli %loose, %shifts : vector<${tiling.run}xi32>
//# for width in [1, 2, 4] if width < per_word
//# set length = tiling.run // width
//# for side in range(2)
      %side${side}_of${width} = vector.shuffle %merged${width}, %merged${width} ${range(side, length, 2) | list}
          : vector<${length}xi32>, vector<${length}xi32>
//# endfor
      %merged${2 * width} = arith.addi %side0_of${width}, %side1_of${width} : vector<${length // 2}xi32>
//# endfor
      return %merged${per_word} : ${data.words}
    }
