//# set values = "tensor<" ~ tiling.run ~ "x" ~ x.storage ~ ">"
//# set codes = "tensor<" ~ tiling.run ~ "xi32>"
    func.func private @as_tensor(%words: ${x.words}) -> ${values} {
      %origin = arith.constant 0 : index
      %run = vector.bitcast %words : ${x.words} to ${x.vector}
      %empty = tensor.empty() : ${values}
      %values = vector.transfer_write %run, %empty[%origin] : ${x.vector}, ${values}
      return %values : ${values}
    }

//# for key, body in code.reductions.items()
    func.func private @largest_${key}(%words: ${x.words}) -> i32 {
      %values = func.call @as_tensor(%words) : (${x.words}) -> ${values}
      %key_of_zero = arith.constant dense<${code.key_of_zero}> : tensor<i32>
      %reduced = linalg.generic {
          indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> ()>], iterator_types = ["reduction"]}
          ins(%values : ${values}) outs(%key_of_zero : tensor<i32>) {
      ^bb0(%stored: ${x.storage}, %so_far: i32):
        ${body.lines | join("\n        ")}
        %larger = arith.maxui ${body.results}, %so_far : i32
        linalg.yield %larger : i32
      } -> tensor<i32>
      %unused = arith.constant 0 : i32
      %held = vector.transfer_read %reduced[], %unused : tensor<i32>, vector<i32>
      %largest = vector.extract %held[] : i32 from vector<i32>
      return %largest : i32
    }

//# endfor
//# if is_centered
    func.func private @nested_range(%key: i32, %low: i32, %center: f32, %table: tensor<?xf32>,
                                    %nested_table: tensor<?xf32>) -> (i32, i32, i32) {
      %plain, %is_at_risk = func.call @plain_range(%key, %low, %center) : (i32, i32, f32) -> (i32, i1)
      // Few blocks have a scale that is tiny or huge, so the rest skip the work.
      %range:3 = scf.if %is_at_risk -> (i32, i32, i32) {
        ${code.safe_range.lines | join("\n        ")}
        scf.yield ${code.safe_range.results} : i32, i32, i32
      } else {
        %first_code = arith.constant 0 : i32
        %last_code = arith.constant ${2 ** spec.format.bits - 1} : i32
        scf.yield %plain, %first_code, %last_code : i32, i32, i32
      }
      return %range#0, %range#1, %range#2 : i32, i32, i32
    }

    func.func private @plain_range(%key: i32, %low: i32, %center: f32) -> (i32, i1) {
      ${code.plain_range.lines | join("\n      ")}
      return ${code.plain_range.results} : i32, i1
    }

//# endif
    func.func private @block_scale(%key: i32) -> (${absmax.storage}, f32, f32) {
      ${code.scale.lines | join("\n      ")}
      return ${code.scale.results} : ${absmax.storage}, f32, f32
    }

    func.func private @encode(%words: ${x.words}, %shrink: f32, %factor: f32${", %table: tensor<?xf32>" if tables}
                              ${", %center: f32, %lowest: i32, %highest: i32" if is_centered}) -> ${data.words} {
      %values = func.call @as_tensor(%words) : (${x.words}) -> ${values}
      %empty = tensor.empty() : ${codes}
      %codes = linalg.generic {
          indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
          ins(%values : ${values}) outs(%empty : ${codes}) {
      ^bb0(%stored: ${x.storage}, %unwritten: i32):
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
//# if spec.format.name == "nf4" or spec.format.is_microscaled
      // Devices would disagree on NaN's code. The other formats settle that for each value.
      %is_nan = arith.cmpf uno, %factor, %factor : f32
      %blank = arith.constant dense<0> : ${data.words}
      %packed = arith.select %is_nan, %blank, %merged${per_word} : ${data.words}
      return %packed : ${data.words}
//# else
      return %merged${per_word} : ${data.words}
//# endif
    }
