module @module {
  func.func @main(%arg0: !torch.vtensor<[?,64],bf16>, %arg1: !torch.vtensor<[32,64],si8>, %arg2: !torch.vtensor<[32],bf16>) -> !torch.vtensor<[?,32],bf16> attributes {torch.assume_strict_symbolic_shapes} {
    %none = torch.constant.none
    %none_0 = torch.constant.none
    %int1 = torch.constant.int 1
    %cpu = torch.constant.device "cpu"
    %int0 = torch.constant.int 0
    torch.aten._assert_tensor_metadata %arg1, %none, %none_0, %int1, %cpu, %int0 : !torch.vtensor<[32,64],si8>, !torch.none, !torch.none, !torch.int, !torch.Device, !torch.int
    %int15 = torch.constant.int 15
    %0 = torch.prims.convert_element_type %arg1, %int15 : !torch.vtensor<[32,64],si8>, !torch.int -> !torch.vtensor<[32,64],bf16>
    %int1_1 = torch.constant.int 1
    %1 = torch.aten.unsqueeze %arg2, %int1_1 : !torch.vtensor<[32],bf16>, !torch.int -> !torch.vtensor<[32,1],bf16>
    %2 = torch.aten.mul.Tensor %0, %1 : !torch.vtensor<[32,64],bf16>, !torch.vtensor<[32,1],bf16> -> !torch.vtensor<[32,64],bf16>
    %none_2 = torch.constant.none
    %3 = torch.aten.linear %arg0, %2, %none_2 : !torch.vtensor<[?,64],bf16>, !torch.vtensor<[32,64],bf16>, !torch.none -> !torch.vtensor<[?,32],bf16>
    return %3 : !torch.vtensor<[?,32],bf16>
  }
}
