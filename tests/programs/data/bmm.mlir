module @module {
  func.func @main(%arg0: !torch.vtensor<[?,40,64],bf16>, %arg1: !torch.vtensor<[?,64,48],bf16>) -> !torch.vtensor<[?,40,48],bf16> attributes {torch.assume_strict_symbolic_shapes} {
    %0 = torch.aten.bmm %arg0, %arg1 : !torch.vtensor<[?,40,64],bf16>, !torch.vtensor<[?,64,48],bf16> -> !torch.vtensor<[?,40,48],bf16>
    return %0 : !torch.vtensor<[?,40,48],bf16>
  }
}
