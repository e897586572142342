module @module {
  func.func @main(%arg0: !torch.vtensor<[?,?,1536],bf16>) -> !torch.vtensor<[?,1536],bf16> attributes {torch.assume_strict_symbolic_shapes} {
    %int0 = torch.constant.int 0
    %int0_0 = torch.constant.int 0
    %int9223372036854775807 = torch.constant.int 9223372036854775807
    %int1 = torch.constant.int 1
    %0 = torch.aten.slice.Tensor %arg0, %int0, %int0_0, %int9223372036854775807, %int1 : !torch.vtensor<[?,?,1536],bf16>, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[?,?,1536],bf16>
    %int1_1 = torch.constant.int 1
    %int-1 = torch.constant.int -1
    %1 = torch.aten.select.int %0, %int1_1, %int-1 : !torch.vtensor<[?,?,1536],bf16>, !torch.int, !torch.int -> !torch.vtensor<[?,1536],bf16>
    %int2 = torch.constant.int 2
    %2 = torch.aten.mul.Scalar %1, %int2 : !torch.vtensor<[?,1536],bf16>, !torch.int -> !torch.vtensor<[?,1536],bf16>
    return %2 : !torch.vtensor<[?,1536],bf16>
  }
}
