module @module {
  func.func @main(%arg0: !torch.vtensor<[?,64],si8>, %arg1: !torch.vtensor<[64,40],si8>) -> !torch.vtensor<[?,40],si32> attributes {torch.assume_strict_symbolic_shapes} {
    %0 = torch.aten._int_mm %arg0, %arg1 : !torch.vtensor<[?,64],si8>, !torch.vtensor<[64,40],si8> -> !torch.vtensor<[?,40],si32>
    return %0 : !torch.vtensor<[?,40],si32>
  }
}
