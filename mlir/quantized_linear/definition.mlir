// What a linear layer with 4-bit weights sums, in plain linalg. `wavesmith verify` runs it beside the kernel.
// Codes and blocks run on from one row of the weights into the next. A byte's first code is its high nibble.
!matrix = tensor<?x?xf32>
!scales = tensor<?x${"i8" if nested else "f32"}>

func.func @definition(%x: !matrix, %levels: tensor<16xf32>, %nested_levels: tensor<256xf32>, %rows: i64,
    %data: tensor<?xi8>, %absmax: !scales${", %nested_absmax: tensor<?xf32>, %nested_offset: tensor<1xf32>" if nested})
    -> !matrix {
//# for number in (0, 1, 2, 4, 15)
  %c${number} = arith.constant ${number} : index
//# endfor
  %block_size = arith.constant ${block_size} : index
  %m = tensor.dim %x, %c0 : !matrix
  %k = tensor.dim %x, %c1 : !matrix
  %n = arith.index_cast %rows : i64 to index

  %no_weights = tensor.empty(%n, %k) : !matrix
  %weights = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>], iterator_types = ["parallel", "parallel"]}
      outs(%no_weights : !matrix) {
  ^bb0(%unused: f32):
    %row = linalg.index 0 : index
    %column = linalg.index 1 : index
    %row_start = arith.muli %row, %k : index
    %place = arith.addi %row_start, %column : index
    %byte_place = arith.divui %place, %c2 : index
    %byte = tensor.extract %data[%byte_place] : tensor<?xi8>
    %codes = arith.index_castui %byte : i8 to index
    %high = arith.shrui %codes, %c4 : index
    %low = arith.andi %codes, %c15 : index
    %parity = arith.remui %place, %c2 : index
    %is_first = arith.cmpi eq, %parity, %c0 : index
    %code = arith.select %is_first, %high, %low : index
    %level = tensor.extract %levels[%code] : tensor<16xf32>
    %block = arith.divui %place, %block_size : index
//# if nested
    %stored = tensor.extract %absmax[%block] : !scales
    %scale_code = arith.index_castui %stored : i8 to index
    %scale_level = tensor.extract %nested_levels[%scale_code] : tensor<256xf32>
    %c256 = arith.constant 256 : index
    %group = arith.divui %block, %c256 : index
    %outer = tensor.extract %nested_absmax[%group] : tensor<?xf32>
    %offset = tensor.extract %nested_offset[%c0] : tensor<1xf32>
    %centered = arith.mulf %scale_level, %outer : f32
    %scale = arith.addf %centered, %offset : f32
//# else
    %scale = tensor.extract %absmax[%block] : !scales
//# endif
    %weight = arith.mulf %level, %scale : f32
    linalg.yield %weight : f32
  } -> !matrix

  %zero = arith.constant 0.0 : f32
  %no_sums = tensor.empty(%m, %n) : !matrix
  %zeros = linalg.fill ins(%zero : f32) outs(%no_sums : !matrix) -> !matrix
  %sums = linalg.matmul indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                                         affine_map<(m, n, k) -> (m, n)>]
      ins(%x, %weights : !matrix, !matrix) outs(%zeros : !matrix) -> !matrix
  return %sums : !matrix
}
