module @module {
  func.func @main(%arg0: !torch.vtensor<[?,64],bf16>, %arg1: !torch.vtensor<[64,64],bf16>, %arg2: !torch.vtensor<[64],bf16>) -> (!torch.vtensor<[?,64],bf16>, !torch.vtensor<[?,64],bf16>) attributes {torch.assume_strict_symbolic_shapes} {
    %0 = torch.aten.linear %arg0, %arg1, %arg2 : !torch.vtensor<[?,64],bf16>, !torch.vtensor<[64,64],bf16>, !torch.vtensor<[64],bf16> -> !torch.vtensor<[?,64],bf16>
    %1 = torch.aten.relu %0 : !torch.vtensor<[?,64],bf16> -> !torch.vtensor<[?,64],bf16>
    %int1 = torch.constant.int 1
    %2 = torch.aten.add.Tensor %1, %arg0, %int1 : !torch.vtensor<[?,64],bf16>, !torch.vtensor<[?,64],bf16>, !torch.int -> !torch.vtensor<[?,64],bf16>
    return %0, %2 : !torch.vtensor<[?,64],bf16>, !torch.vtensor<[?,64],bf16>
  }
}
