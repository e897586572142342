module @module {
  func.func @main(%arg0: !torch.vtensor<[?,64],f32>, %arg1: !torch.vtensor<[64,44],bf16>) -> !torch.vtensor<[?,44],f32> attributes {torch.assume_strict_symbolic_shapes} {
    %none = torch.constant.none
    %none_0 = torch.constant.none
    %int15 = torch.constant.int 15
    %cpu = torch.constant.device "cpu"
    %int0 = torch.constant.int 0
    torch.aten._assert_tensor_metadata %arg1, %none, %none_0, %int15, %cpu, %int0 : !torch.vtensor<[64,44],bf16>, !torch.none, !torch.none, !torch.int, !torch.Device, !torch.int
    %int6 = torch.constant.int 6
    %0 = torch.prims.convert_element_type %arg1, %int6 : !torch.vtensor<[64,44],bf16>, !torch.int -> !torch.vtensor<[64,44],f32>
    %1 = torch.aten.matmul %arg0, %0 : !torch.vtensor<[?,64],f32>, !torch.vtensor<[64,44],f32> -> !torch.vtensor<[?,44],f32>
    return %1 : !torch.vtensor<[?,44],f32>
  }
}
