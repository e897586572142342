// Host code with a bit of everything: scratch between two dispatches, a fill, and an argument handed back.
#each = affine_map<(i, j) -> (i, j)>
#column = affine_map<(i, j) -> (j)>

module @named {
  func.func @staged(%x: tensor<?x128xf32>, %y: tensor<?x128xf32>) -> (tensor<?x128xf32>, tensor<?xi32>, tensor<?x128xf32>) {
    %c0 = arith.constant 0 : index
    %rows = tensor.dim %x, %c0 : tensor<?x128xf32>
    %lowest = arith.constant -1.0e30 : f32
    %vector = tensor.empty() : tensor<128xf32>
    %start = linalg.fill ins(%lowest : f32) outs(%vector : tensor<128xf32>) -> tensor<128xf32>
    %maxima = linalg.generic {indexing_maps = [#each, #column], iterator_types = ["reduction", "parallel"]}
        ins(%y : tensor<?x128xf32>) outs(%start : tensor<128xf32>) {
    ^bb0(%a: f32, %so_far: f32):
      %larger = arith.maxnumf %a, %so_far : f32
      linalg.yield %larger : f32
    } -> tensor<128xf32>

    %matrix = tensor.empty(%rows) : tensor<?x128xf32>
    %shifted = linalg.generic {indexing_maps = [#each, #column, #each], iterator_types = ["parallel", "parallel"]}
        ins(%x, %maxima : tensor<?x128xf32>, tensor<128xf32>) outs(%matrix : tensor<?x128xf32>) {
    ^bb0(%a: f32, %b: f32, %unused: f32):
      %difference = arith.subf %a, %b : f32
      linalg.yield %difference : f32
    } -> tensor<?x128xf32>

    %seven = arith.constant 7 : i32
    %sevens = flow.tensor.splat %seven : tensor<?xi32>{%rows}
    return %shifted, %sevens, %x : tensor<?x128xf32>, tensor<?xi32>, tensor<?x128xf32>
  }
}
