module @module {
  func.func @main(%arg0: !torch.vtensor<[?,64],bf16>, %arg1: !torch.vtensor<[64,32],bf16>) -> !torch.vtensor<[?,32],f32> attributes {torch.assume_strict_symbolic_shapes} {
    %none = torch.constant.none
    %none_0 = torch.constant.none
    %int15 = torch.constant.int 15
    %cpu = torch.constant.device "cpu"
    %int0 = torch.constant.int 0
    torch.aten._assert_tensor_metadata %arg0, %none, %none_0, %int15, %cpu, %int0 : !torch.vtensor<[?,64],bf16>, !torch.none, !torch.none, !torch.int, !torch.Device, !torch.int
    %int6 = torch.constant.int 6
    %0 = torch.prims.convert_element_type %arg0, %int6 : !torch.vtensor<[?,64],bf16>, !torch.int -> !torch.vtensor<[?,64],f32>
    %none_1 = torch.constant.none
    %none_2 = torch.constant.none
    %int15_3 = torch.constant.int 15
    %cpu_4 = torch.constant.device "cpu"
    %int0_5 = torch.constant.int 0
    torch.aten._assert_tensor_metadata %arg1, %none_1, %none_2, %int15_3, %cpu_4, %int0_5 : !torch.vtensor<[64,32],bf16>, !torch.none, !torch.none, !torch.int, !torch.Device, !torch.int
    %int6_6 = torch.constant.int 6
    %1 = torch.prims.convert_element_type %arg1, %int6_6 : !torch.vtensor<[64,32],bf16>, !torch.int -> !torch.vtensor<[64,32],f32>
    %2 = torch.aten.matmul %0, %1 : !torch.vtensor<[?,64],f32>, !torch.vtensor<[64,32],f32> -> !torch.vtensor<[?,32],f32>
    return %2 : !torch.vtensor<[?,32],f32>
  }
}
