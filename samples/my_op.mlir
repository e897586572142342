// The squared differences of two matrices, and the sum of each row of the first.
// The first op is plain elementwise, and the second reduces rows. Each takes wavesmith's schedule for its kind.
#each = affine_map<(row, column) -> (row, column)>
#row = affine_map<(row, column) -> (row)>

func.func @my_op(%x: tensor<?x?xf32>, %y: tensor<?x?xf32>) -> (tensor<?x?xf32>, tensor<?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %rows = tensor.dim %x, %c0 : tensor<?x?xf32>
  %columns = tensor.dim %x, %c1 : tensor<?x?xf32>

  %matrix = tensor.empty(%rows, %columns) : tensor<?x?xf32>
  %squares = linalg.generic {indexing_maps = [#each, #each, #each], iterator_types = ["parallel", "parallel"]}
      ins(%x, %y : tensor<?x?xf32>, tensor<?x?xf32>) outs(%matrix : tensor<?x?xf32>) {
  ^bb0(%a: f32, %b: f32, %unused: f32):
    %difference = arith.subf %a, %b : f32
    %square = arith.mulf %difference, %difference : f32
    linalg.yield %square : f32
  } -> tensor<?x?xf32>

  %zero = arith.constant 0.0 : f32
  %vector = tensor.empty(%rows) : tensor<?xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%vector : tensor<?xf32>) -> tensor<?xf32>
  %sums = linalg.generic {indexing_maps = [#each, #row], iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<?x?xf32>) outs(%zeros : tensor<?xf32>) {
  ^bb0(%a: f32, %so_far: f32):
    %sum = arith.addf %a, %so_far : f32
    linalg.yield %sum : f32
  } -> tensor<?xf32>
  return %squares, %sums : tensor<?x?xf32>, tensor<?xf32>
}
