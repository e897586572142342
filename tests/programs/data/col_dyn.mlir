module @module {
  func.func @main(%arg0: !torch.vtensor<[?,?],bf16>, %arg1: !torch.vtensor<[?,1],bf16>) -> !torch.vtensor<[?,?],bf16> attributes {torch.assume_strict_symbolic_shapes} {
    %0 = torch.aten.mul.Tensor %arg0, %arg1 : !torch.vtensor<[?,?],bf16>, !torch.vtensor<[?,1],bf16> -> !torch.vtensor<[?,?],bf16>
    return %0 : !torch.vtensor<[?,?],bf16>
  }
}
