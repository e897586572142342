// What a layer of experts computes, in plain linalg. `wavesmith verify` runs it beside the kernel.
// The weights are given dequantized, and a bias that the layer lacks as zeros.
!stack = tensor<?x?x?xf32>
!matrix = tensor<?x?xf32>
!numbers = tensor<?xi64>
#both = affine_map<(r, n) -> (r, n)>

// Each row by the matrix that it chose, plus that one's bias. With no such matrix it gives zeros.
func.func private @product(%x: !matrix, %w: !stack, %bias: !matrix, %chosen: !numbers) -> !matrix {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f32
  %rows = tensor.dim %x, %c0 : !matrix
  %experts = tensor.dim %w, %c0 : !stack
  %columns = tensor.dim %w, %c1 : !stack
  %empty = tensor.empty(%rows, %columns) : !matrix
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !matrix) -> !matrix
  %sums = linalg.generic {indexing_maps = [affine_map<(r, n, k) -> (r, k)>, affine_map<(r, n, k) -> (r)>,
      affine_map<(r, n, k) -> (r, n)>], iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%x, %chosen : !matrix, !numbers) outs(%zeros : !matrix) {
  ^bb0(%value: f32, %choice: i64, %sum: f32):
    %n = linalg.index 1 : index
    %k = linalg.index 2 : index
    %wanted = arith.index_cast %choice : i64 to index
    %exists = arith.cmpi ult, %wanted, %experts : index
    %expert = arith.select %exists, %wanted, %c0 : index
    %weight = tensor.extract %w[%expert, %n, %k] : !stack
    %own_bias = tensor.extract %bias[%expert, %n] : !matrix
    %is_first = arith.cmpi eq, %k, %c0 : index
    %before = arith.select %is_first, %own_bias, %sum : f32
    %term = arith.mulf %value, %weight : f32
    %more = arith.addf %before, %term : f32
    %kept = arith.select %exists, %more, %zero : f32
    linalg.yield %kept : f32
  } -> !matrix
  return %sums : !matrix
}

//# if not gate
func.func @definition(%x: !matrix, %w: !stack, %bias: !matrix, %offsets: !numbers) -> !matrix {
  %c0 = arith.constant 0 : index
  %none = arith.constant 0 : i64
  %rows = tensor.dim %x, %c0 : !matrix
  %empty = tensor.empty(%rows) : !numbers
  %zeros = linalg.fill ins(%none : i64) outs(%empty : !numbers) -> !numbers
  // A row's expert is the count of the runs that have ended.
  %chosen = linalg.generic {indexing_maps = [affine_map<(r, e) -> (e)>, affine_map<(r, e) -> (r)>],
      iterator_types = ["parallel", "reduction"]} ins(%offsets : !numbers) outs(%zeros : !numbers) {
  ^bb0(%end: i64, %count: i64):
    %r = linalg.index 0 : index
    %row = arith.index_cast %r : index to i64
    %has_ended = arith.cmpi sle, %end, %row : i64
    %one_more = arith.extui %has_ended : i1 to i64
    %more = arith.addi %count, %one_more : i64
    linalg.yield %more : i64
  } -> !numbers
  %out = func.call @product(%x, %w, %bias, %chosen) : (!matrix, !stack, !matrix, !numbers) -> !matrix
  return %out : !matrix
}
//# else
// x has a row for each choice, and %ids each choice's expert. A token's choices lie together.
func.func @definition(%x: !matrix, %gate_up: !stack, %gate_up_bias: !matrix, %down: !stack, %down_bias: !matrix,
    %ids: !numbers, %weights: !matrix) -> !matrix {
//# for number in range(3)
  %c${number} = arith.constant ${number} : index
//# endfor
  %rows = tensor.dim %x, %c0 : !matrix
  %hidden = tensor.dim %x, %c1 : !matrix
  %intermediate = tensor.dim %down, %c2 : !stack
  %tokens = tensor.dim %weights, %c0 : !matrix
  %top_k = tensor.dim %weights, %c1 : !matrix
  %sums = func.call @product(%x, %gate_up, %gate_up_bias, %ids) : (!matrix, !stack, !matrix, !numbers) -> !matrix

  %nothing_gated = tensor.empty(%rows, %intermediate) : !matrix
  %gated = linalg.generic {indexing_maps = [#both], iterator_types = ["parallel", "parallel"]}
      outs(%nothing_gated : !matrix) {
  ^bb0(%unused: f32):
    %r = linalg.index 0 : index
    %i = linalg.index 1 : index
    %gate_place = arith.muli %i, %c${2 if gate.interleaved else 1} : index
    %up_place = arith.addi %gate_place, ${"%c1" if gate.interleaved else "%intermediate"} : index
    %gate = tensor.extract %sums[%r, %gate_place] : !matrix
    %up = tensor.extract %sums[%r, %up_place] : !matrix
//# for line in gate_lines
    ${line}
//# endfor
    linalg.yield ${gated} : f32
  } -> !matrix
  %results = func.call @product(%gated, %down, %down_bias, %ids) : (!matrix, !stack, !matrix, !numbers) -> !matrix

  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty(%tokens, %hidden) : !matrix
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !matrix) -> !matrix
  %out = linalg.generic {indexing_maps = [affine_map<(t, h, c) -> (t, c)>, affine_map<(t, h, c) -> (t, h)>],
      iterator_types = ["parallel", "parallel", "reduction"]} ins(%weights : !matrix) outs(%zeros : !matrix) {
  ^bb0(%weight: f32, %sum: f32):
    %t = linalg.index 0 : index
    %h = linalg.index 1 : index
    %c = linalg.index 2 : index
    %first = arith.muli %t, %top_k : index
    %row = arith.addi %first, %c : index
    %result = tensor.extract %results[%row, %h] : !matrix
    %term = arith.mulf %weight, %result : f32
    %more = arith.addf %sum, %term : f32
    linalg.yield %more : f32
  } -> !matrix
  return %out : !matrix
}
//# endif
