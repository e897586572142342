module @module {
  func.func @main(%arg0: !torch.vtensor<[?,1536],bf16>, %arg1: !torch.vtensor<[?,1536],f32>, %arg2: !torch.vtensor<[?,1536],i1>) -> !torch.vtensor<[?,1536],f16> attributes {torch.assume_strict_symbolic_shapes} {
    %none = torch.constant.none
    %none_0 = torch.constant.none
    %int15 = torch.constant.int 15
    %cpu = torch.constant.device "cpu"
    %int0 = torch.constant.int 0
    torch.aten._assert_tensor_metadata %arg0, %none, %none_0, %int15, %cpu, %int0 : !torch.vtensor<[?,1536],bf16>, !torch.none, !torch.none, !torch.int, !torch.Device, !torch.int
    %int6 = torch.constant.int 6
    %0 = torch.prims.convert_element_type %arg0, %int6 : !torch.vtensor<[?,1536],bf16>, !torch.int -> !torch.vtensor<[?,1536],f32>
    %int1 = torch.constant.int 1
    %1 = torch.aten.add.Tensor %0, %arg1, %int1 : !torch.vtensor<[?,1536],f32>, !torch.vtensor<[?,1536],f32>, !torch.int -> !torch.vtensor<[?,1536],f32>
    %float0.000000e00 = torch.constant.float 0.000000e+00
    %2 = torch.aten.where.ScalarOther %arg2, %1, %float0.000000e00 : !torch.vtensor<[?,1536],i1>, !torch.vtensor<[?,1536],f32>, !torch.float -> !torch.vtensor<[?,1536],f32>
    %none_1 = torch.constant.none
    %none_2 = torch.constant.none
    %int6_3 = torch.constant.int 6
    %cpu_4 = torch.constant.device "cpu"
    %int0_5 = torch.constant.int 0
    torch.aten._assert_tensor_metadata %2, %none_1, %none_2, %int6_3, %cpu_4, %int0_5 : !torch.vtensor<[?,1536],f32>, !torch.none, !torch.none, !torch.int, !torch.Device, !torch.int
    %int5 = torch.constant.int 5
    %3 = torch.prims.convert_element_type %2, %int5 : !torch.vtensor<[?,1536],f32>, !torch.int -> !torch.vtensor<[?,1536],f16>
    return %3 : !torch.vtensor<[?,1536],f16>
  }
}
