module @module {
  func.func @main(%arg0: !torch.vtensor<[?,16,7,7],bf16>, %arg1: !torch.vtensor<[16],bf16>, %arg2: !torch.vtensor<[16],bf16>) -> !torch.vtensor<[?,16,7,7],bf16> attributes {torch.assume_strict_symbolic_shapes} {
    %int1 = torch.constant.int 1
    %0 = torch.aten.unsqueeze %arg1, %int1 : !torch.vtensor<[16],bf16>, !torch.int -> !torch.vtensor<[16,1],bf16>
    %int2 = torch.constant.int 2
    %1 = torch.aten.unsqueeze %0, %int2 : !torch.vtensor<[16,1],bf16>, !torch.int -> !torch.vtensor<[16,1,1],bf16>
    %2 = torch.aten.mul.Tensor %arg0, %1 : !torch.vtensor<[?,16,7,7],bf16>, !torch.vtensor<[16,1,1],bf16> -> !torch.vtensor<[?,16,7,7],bf16>
    %int1_0 = torch.constant.int 1
    %3 = torch.aten.unsqueeze %arg2, %int1_0 : !torch.vtensor<[16],bf16>, !torch.int -> !torch.vtensor<[16,1],bf16>
    %int2_1 = torch.constant.int 2
    %4 = torch.aten.unsqueeze %3, %int2_1 : !torch.vtensor<[16,1],bf16>, !torch.int -> !torch.vtensor<[16,1,1],bf16>
    %int1_2 = torch.constant.int 1
    %5 = torch.aten.add.Tensor %2, %4, %int1_2 : !torch.vtensor<[?,16,7,7],bf16>, !torch.vtensor<[16,1,1],bf16>, !torch.int -> !torch.vtensor<[?,16,7,7],bf16>
    %6 = torch.aten.relu %5 : !torch.vtensor<[?,16,7,7],bf16> -> !torch.vtensor<[?,16,7,7],bf16>
    return %6 : !torch.vtensor<[?,16,7,7],bf16>
  }
}
