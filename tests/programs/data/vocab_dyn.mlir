module @module {
  func.func @main(%arg0: !torch.vtensor<[?,50257],bf16>, %arg1: !torch.vtensor<[50257],bf16>) -> !torch.vtensor<[?,50257],bf16> attributes {torch.assume_strict_symbolic_shapes} {
    %int1 = torch.constant.int 1
    %0 = torch.aten.add.Tensor %arg0, %arg1, %int1 : !torch.vtensor<[?,50257],bf16>, !torch.vtensor<[50257],bf16>, !torch.int -> !torch.vtensor<[?,50257],bf16>
    %float5.000000e-01 = torch.constant.float 5.000000e-01
    %1 = torch.aten.mul.Scalar %0, %float5.000000e-01 : !torch.vtensor<[?,50257],bf16>, !torch.float -> !torch.vtensor<[?,50257],bf16>
    return %1 : !torch.vtensor<[?,50257],bf16>
  }
}
