module @module {
  func.func @main(%arg0: !torch.tensor<[?,1536],bf16>, %arg1: !torch.vtensor<[?,1536],bf16>) -> !torch.vtensor<[?,1536],bf16> attributes {torch.assume_strict_symbolic_shapes} {
    %0 = torch.copy.to_vtensor %arg0 : !torch.vtensor<[?,1536],bf16>
    %int1 = torch.constant.int 1
    %1 = torch.aten.add.Tensor %0, %arg1, %int1 : !torch.vtensor<[?,1536],bf16>, !torch.vtensor<[?,1536],bf16>, !torch.int -> !torch.vtensor<[?,1536],bf16>
    torch.overwrite.tensor.contents %1 overwrites %arg0 : !torch.vtensor<[?,1536],bf16>, !torch.tensor<[?,1536],bf16>
    %int2 = torch.constant.int 2
    %2 = torch.aten.mul.Scalar %1, %int2 : !torch.vtensor<[?,1536],bf16>, !torch.int -> !torch.vtensor<[?,1536],bf16>
    return %2 : !torch.vtensor<[?,1536],bf16>
  }
}
