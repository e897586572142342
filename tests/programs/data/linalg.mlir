func.func @acc(%a: tensor<?x?xf16>, %b: tensor<?x24xf16>, %c: tensor<?x24xf16>) -> tensor<?x24xf16> {
 %r = linalg.matmul ins(%a, %b : tensor<?x?xf16>, tensor<?x24xf16>) outs(%c : tensor<?x24xf16>) -> tensor<?x24xf16>
 return %r : tensor<?x24xf16> }
func.func @consts(%a: tensor<?x4xf32>) -> (tensor<?x4xf32>, tensor<4xf32>) {
 %w = arith.constant dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32>
 %r = linalg.generic {indexing_maps = [affine_map<(i,j)->(j)>, affine_map<(i,j)->(i,j)>], iterator_types = ["parallel","parallel"]} ins(%w : tensor<4xf32>) outs(%a : tensor<?x4xf32>) {
 ^bb0(%x: f32, %y: f32):
  %p = arith.mulf %x, %y : f32
  linalg.yield %p : f32 } -> tensor<?x4xf32>
 return %r, %w : tensor<?x4xf32>, tensor<4xf32> }
func.func @tr(%a: tensor<?x?xi8>) -> tensor<?x?xi8> {
 %c0 = arith.constant 0 : index
 %c1 = arith.constant 1 : index
 %m = tensor.dim %a, %c0 : tensor<?x?xi8>
 %n = tensor.dim %a, %c1 : tensor<?x?xi8>
 %e = tensor.empty(%n, %m) : tensor<?x?xi8>
 %r = linalg.transpose ins(%a : tensor<?x?xi8>) outs(%e : tensor<?x?xi8>) permutation = [1, 0]
 return %r : tensor<?x?xi8> }
func.func @ins(%a: tensor<?x100xf32> {iree.abi.output = 0 : index}, %b: tensor<?x30xf32>) -> tensor<?x100xf32> {
 %c0 = arith.constant 0 : index
 %m = tensor.dim %b, %c0 : tensor<?x30xf32>
 %s = tensor.extract_slice %a[0, 5] [%m, 30] [1, 1] : tensor<?x100xf32> to tensor<?x30xf32>
 %p = arith.addf %s, %b : tensor<?x30xf32>
 %r = tensor.insert_slice %p into %a[0, 5] [%m, 30] [1, 1] : tensor<?x30xf32> into tensor<?x100xf32>
 return %r : tensor<?x100xf32> }
func.func @win(%a: tensor<70x70xf32>) -> tensor<30x64xf32> {
 %e = tensor.empty() : tensor<30x64xf32>
 %r = linalg.generic {indexing_maps = [affine_map<(i,j)->(i*2+1,j+3)>, affine_map<(i,j)->(i,j)>], iterator_types = ["parallel","parallel"]} ins(%a : tensor<70x70xf32>) outs(%e : tensor<30x64xf32>) {
 ^bb0(%x: f32, %y: f32):
  %p = arith.mulf %x, %x : f32
  linalg.yield %p : f32 } -> tensor<30x64xf32>
 return %r : tensor<30x64xf32> }
