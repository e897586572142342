module @module {
  func.func @main(%arg0: !torch.vtensor<[?,?],bf16>, %arg1: !torch.vtensor<[?],bf16>) -> !torch.vtensor<[?,?],bf16> attributes {torch.assume_strict_symbolic_shapes} {
    %int1 = torch.constant.int 1
    %0 = torch.aten.add.Tensor %arg0, %arg1, %int1 : !torch.vtensor<[?,?],bf16>, !torch.vtensor<[?],bf16>, !torch.int -> !torch.vtensor<[?,?],bf16>
    return %0 : !torch.vtensor<[?,?],bf16>
  }
}
