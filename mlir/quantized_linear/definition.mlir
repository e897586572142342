// What a linear layer with quantized weights sums, in plain linalg. `wavesmith verify` runs it beside the kernel.
// Codes run on from one row of the weights into the next, and so do blocks, unless the format is one of a matrix.
!matrix = tensor<?x?xf32>
!bytes = tensor<?xi8>
!floats = tensor<?xf32>
!order = tensor<?xi32>
//# set looks_up_scales = scheme.scale_type.size == 1
//# set types = {"data": "!bytes", "absmax": "!bytes" if looks_up_scales else "!floats", "zeros": "!bytes", "order": "!order"}

// The code at a place among bytes that hold two each.
func.func private @nibble(%bytes: !bytes, %place: index) -> index {
//# for number in (2, 4, 15)
  %c${number} = arith.constant ${number} : index
//# endfor
  %high_parity = arith.constant ${0 if scheme.starts_in_high_nibble else 1} : index
  %byte_place = arith.divui %place, %c2 : index
  %byte = tensor.extract %bytes[%byte_place] : !bytes
  %codes = arith.index_castui %byte : i8 to index
  %high = arith.shrui %codes, %c4 : index
  %low = arith.andi %codes, %c15 : index
  %parity = arith.remui %place, %c2 : index
  %is_high = arith.cmpi eq, %parity, %high_parity : index
  %code = arith.select %is_high, %high, %low : index
  return %code : index
}

func.func @definition(%x: !matrix, %levels: !floats, %scale_levels: !floats, %rows: i64
//# for name in scheme.parts()
    , %${name}: ${types.get(name, "!floats")}
//# endfor
    ) -> !matrix {
//# for number in (0, 1, 256)
  %c${number} = arith.constant ${number} : index
//# endfor
  %m = tensor.dim %x, %c0 : !matrix
  %k = tensor.dim %x, %c1 : !matrix
  %n = arith.index_cast %rows : i64 to index
  %block_size = ${"arith.constant %d : index" % scheme.block_size if scheme.block_size else "tensor.dim %x, %c1 : !matrix"}

  %no_weights = tensor.empty(%n, %k) : !matrix
  %weights = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>], iterator_types = ["parallel", "parallel"]}
      outs(%no_weights : !matrix) {
  ^bb0(%unused: f32):
    %row = linalg.index 0 : index
    %column = linalg.index 1 : index
    %row_start = arith.muli %row, %k : index
    %place = arith.addi %row_start, %column : index
//# if scheme.bits == 4
    %code = func.call @nibble(%data, %place) : (!bytes, index) -> index
//# else
    %byte = tensor.extract %data[%place] : !bytes
    %code = arith.index_castui %byte : i8 to index
//# endif
    %level = tensor.extract %levels[%code] : !floats

//# if scheme.is_matrix
    %block_rows = arith.constant ${scheme.block_rows} : index
    %band = arith.divui %row, %block_rows : index
    %in_a_row = arith.ceildivui %k, %block_size : index
    %band_start = arith.muli %band, %in_a_row : index
    %along = arith.divui %column, %block_size : index
    %block = arith.addi %band_start, %along : index
//# else
    %block = arith.divui %place, %block_size : index
//# endif
//# if looks_up_scales
    %stored = tensor.extract %absmax[%block] : !bytes
    %scale_code = arith.index_castui %stored : i8 to index
    %inner = tensor.extract %scale_levels[%scale_code] : !floats
//# else
    %inner = tensor.extract %absmax[%block] : !floats
//# endif
//# if scheme.nested
    %group = arith.divui %block, %c256 : index
    %outer = tensor.extract %nested_absmax[%group] : !floats
    %offset = tensor.extract %nested_offset[%c0] : !floats
    %centered = arith.mulf %inner, %outer : f32
    %scale = arith.addf %centered, %offset : f32
//# elif scheme.format == "nvfp4"
    %outer = tensor.extract %global_scale[%row] : !floats
    %scale = arith.divf %inner, %outer : f32
//# endif

//# if scheme.zeros
    %zero_code = func.call @nibble(%zeros, %block) : (!bytes, index) -> index
    %zero_point = tensor.extract %levels[%zero_code] : !floats
//# else
    %zero_point = arith.constant ${8.0 if scheme.format == "int4" else 0.0} : f32
//# endif
    %signed = arith.subf %level, %zero_point : f32
    %weight = arith.mulf %signed, ${"%scale" if scheme.nested or scheme.format == "nvfp4" else "%inner"} : f32
    linalg.yield %weight : f32
  } -> !matrix

//# if scheme.order
  %no_x = tensor.empty(%m, %k) : !matrix
  %reordered = linalg.generic {indexing_maps = [affine_map<(m, k) -> (k)>, affine_map<(m, k) -> (m, k)>],
                               iterator_types = ["parallel", "parallel"]}
      ins(%order : !order) outs(%no_x : !matrix) {
  ^bb0(%source: i32, %unused: f32):
    %row = linalg.index 0 : index
    %column = arith.index_cast %source : i32 to index
    %value = tensor.extract %x[%row, %column] : !matrix
    linalg.yield %value : f32
  } -> !matrix

//# endif
  %zero = arith.constant 0.0 : f32
  %no_sums = tensor.empty(%m, %n) : !matrix
  %blank = linalg.fill ins(%zero : f32) outs(%no_sums : !matrix) -> !matrix
  %sums = linalg.matmul indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                                         affine_map<(m, n, k) -> (m, n)>]
      ins(${"%reordered" if scheme.order else "%x"}, %weights : !matrix, !matrix) outs(%blank : !matrix) -> !matrix
  return %sums : !matrix
}
