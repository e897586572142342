module @jit_f { func.func public @main(%a: tensor<24x64xf32>, %w: tensor<64x40xf32>, %b: tensor<40xf32>, %u: tensor<9xui8>) -> (tensor<24x40xf32> {jax.result_info = "result"}, tensor<9xui8>) {
 %0 = stablehlo.dot_general %a, %w, contracting_dims = [1] x [0] : (tensor<24x64xf32>, tensor<64x40xf32>) -> tensor<24x40xf32>
 %1 = stablehlo.broadcast_in_dim %b, dims = [1] : (tensor<40xf32>) -> tensor<24x40xf32>
 %2 = stablehlo.add %0, %1 : tensor<24x40xf32>
 %3 = stablehlo.add %u, %u : tensor<9xui8>
 return %2, %3 : tensor<24x40xf32>, tensor<9xui8> } }
