//# macro element(result, array, position)
${result}_position = arith.addi %${array.name}_start, ${position} : i32
      ${result}_index = arith.index_castui ${result}_position : i32 to index
      ${result} = memref.load %${array.name}_memory[${result}_index] : ${array.memory}
//# endmacro
//# macro functions(source, result)
    // A run moves as whole vectors. Only one that crosses %end moves an element at a time, and it does so by
    // shifting along, because indexing a vector with a variable would send it to memory.
    func.func private @load_whole(%memory: ${source.memory}, %start: i32, %at: i32) -> ${source.words} {
      %position = arith.addi %start, %at : i32
      %index = arith.index_castui %position : i32 to index
      %run = vector.load %memory[%index] {streamed} : ${source.memory}, ${source.vector}
      %words = vector.bitcast %run : ${source.vector} to ${source.words}
      return %words : ${source.words}
    }

    func.func private @load_padded(%memory: ${source.memory}, %start: i32, %at: i32, %end: i32,
                                   %padding: ${source.storage}) -> ${source.words} {
      %one = arith.constant 1 : i32
      %length = arith.constant ${source.run} : i32
      %past = arith.addi %at, %length : i32
      %has_any = arith.cmpi slt, %at, %end : i32
      %stop = arith.select %has_any, %past, %at : i32
      %all_padding = vector.broadcast %padding : ${source.storage} to ${source.vector}
      %nothing = vector.bitcast %all_padding : ${source.vector} to ${source.words}
      %words = scf.for %each = %at to %stop step %one iter_args(%so_far = %nothing) -> ${source.words} : i32 {
        %is_inside = arith.cmpi slt, %each, %end : i32
        %element = scf.if %is_inside -> ${source.storage} {
          %position = arith.addi %start, %each : i32
          %index = arith.index_castui %position : i32 to index
          %loaded = memref.load %memory[%index] : ${source.memory}
          scf.yield %loaded : ${source.storage}
        } else {
          scf.yield %padding : ${source.storage}
        }
        %earlier = vector.bitcast %so_far : ${source.words} to ${source.vector}
        %latest = vector.broadcast %element : ${source.storage} to ${source.vector}
        %run = vector.shuffle %earlier, %latest ${range(1, source.run + 1) | list} : ${source.vector}, ${source.vector}
        %shifted = vector.bitcast %run : ${source.vector} to ${source.words}
        scf.yield %shifted : ${source.words}
      }
      return %words : ${source.words}
    }

    func.func private @load(%memory: ${source.memory}, %start: i32, %at: i32, %end: i32,
                            %padding: ${source.storage}) -> ${source.words} {
      %length = arith.constant ${source.run} : i32
      %past = arith.addi %at, %length : i32
      %is_whole = arith.cmpi sle, %past, %end : i32
      %words = scf.if %is_whole -> ${source.words} {
        %whole = func.call @load_whole(%memory, %start, %at) : (${source.memory}, i32, i32) -> ${source.words}
        scf.yield %whole : ${source.words}
      } else {
        %padded = func.call @load_padded(%memory, %start, %at, %end, %padding)
            : (${source.memory}, i32, i32, i32, ${source.storage}) -> ${source.words}
        scf.yield %padded : ${source.words}
      }
      return %words : ${source.words}
    }

    func.func private @store(%words: ${result.words}, %memory: ${result.memory}, %start: i32, %at: i32, %end: i32) {
      %one = arith.constant 1 : i32
      %length = arith.constant ${result.run} : i32
      %past = arith.addi %at, %length : i32
      %is_whole = arith.cmpi sle, %past, %end : i32
      scf.if %is_whole {
        %position = arith.addi %start, %at : i32
        %index = arith.index_castui %position : i32 to index
        %run = vector.bitcast %words : ${result.words} to ${result.vector}
        vector.store %run, %memory[%index] : ${result.memory}, ${result.vector}
      } else {
        %spent = scf.for %each = %at to %end step %one iter_args(%left = %words) -> ${result.words} : i32 {
          %position = arith.addi %start, %each : i32
          %index = arith.index_castui %position : i32 to index
          %run = vector.bitcast %left : ${result.words} to ${result.vector}
          %element = vector.extract %run[0] : ${result.storage} from ${result.vector}
          memref.store %element, %memory[%index] : ${result.memory}
          %rest = vector.shuffle %run, %run ${range(1, result.run + 1) | list} : ${result.vector}, ${result.vector}
          %shifted = vector.bitcast %rest : ${result.vector} to ${result.words}
          scf.yield %shifted : ${result.words}
        }
      }
      return
    }
//# endmacro
