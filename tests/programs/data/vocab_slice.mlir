module @module {
  func.func @main(%arg0: !torch.vtensor<[?,50304],bf16>) -> !torch.vtensor<[?,50257],bf16> attributes {torch.assume_strict_symbolic_shapes} {
    %int0 = torch.constant.int 0
    %int0_0 = torch.constant.int 0
    %int9223372036854775807 = torch.constant.int 9223372036854775807
    %int1 = torch.constant.int 1
    %0 = torch.aten.slice.Tensor %arg0, %int0, %int0_0, %int9223372036854775807, %int1 : !torch.vtensor<[?,50304],bf16>, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[?,50304],bf16>
    %int1_1 = torch.constant.int 1
    %int0_2 = torch.constant.int 0
    %int50257 = torch.constant.int 50257
    %int1_3 = torch.constant.int 1
    %1 = torch.aten.slice.Tensor %0, %int1_1, %int0_2, %int50257, %int1_3 : !torch.vtensor<[?,50304],bf16>, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[?,50257],bf16>
    %int2 = torch.constant.int 2
    %2 = torch.aten.mul.Scalar %1, %int2 : !torch.vtensor<[?,50257],bf16>, !torch.int -> !torch.vtensor<[?,50257],bf16>
    return %2 : !torch.vtensor<[?,50257],bf16>
  }
}
