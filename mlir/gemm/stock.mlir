// A product as a user of stock IREE would write it, with fixed sizes. The benchmark compiles it with no schedule.
!a = tensor<${m}x${k}x${element}>
!b = tensor<${k}x${n}x${element}>
!sums = tensor<${m}x${n}xf32>
!result = tensor<${m}x${n}x${element}>

func.func @matmul(%a: !a, %b: !b, %room: !hal.buffer {iree.abi.output = 0 : index}) -> !result {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : !sums
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !sums) -> !sums
  %sums = linalg.matmul ins(%a, %b : !a, !b) outs(%zeros : !sums) -> !sums
  %result = arith.truncf %sums : !sums to !result
  return %result : !result
}
