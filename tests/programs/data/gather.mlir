module @module {
  func.func @main(%arg0: !torch.vtensor<[?,64],bf16>, %arg1: !torch.vtensor<[?,32],si64>) -> !torch.vtensor<[?,32],bf16> attributes {torch.assume_strict_symbolic_shapes} {
    %int1 = torch.constant.int 1
    %false = torch.constant.bool false
    %0 = torch.aten.gather %arg0, %int1, %arg1, %false : !torch.vtensor<[?,64],bf16>, !torch.int, !torch.vtensor<[?,32],si64>, !torch.bool -> !torch.vtensor<[?,32],bf16>
    %int2 = torch.constant.int 2
    %1 = torch.aten.mul.Scalar %0, %int2 : !torch.vtensor<[?,32],bf16>, !torch.int -> !torch.vtensor<[?,32],bf16>
    return %1 : !torch.vtensor<[?,32],bf16>
  }
}
