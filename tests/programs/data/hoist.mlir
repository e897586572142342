module @module {
  util.global private @__auto.g = #flow.parameter.named<"model"::"g"> : tensor<32xf32>
  util.global private @__auto.w = #flow.parameter.named<"model"::"w"> : tensor<64x32xf32>
  func.func @main(%arg0: !torch.vtensor<[?,64],f16>) -> !torch.vtensor<[?,32],f16> attributes {torch.assume_strict_symbolic_shapes} {
    %__auto.g = util.global.load @__auto.g : tensor<32xf32>
    %0 = torch_c.from_builtin_tensor %__auto.g : tensor<32xf32> -> !torch.vtensor<[32],f32>
    %1 = torch.aten.exp %0 : !torch.vtensor<[32],f32> -> !torch.vtensor<[32],f32>
    %__auto.w = util.global.load @__auto.w : tensor<64x32xf32>
    %2 = torch_c.from_builtin_tensor %__auto.w : tensor<64x32xf32> -> !torch.vtensor<[64,32],f32>
    %3 = torch.aten.mul.Tensor %2, %1 : !torch.vtensor<[64,32],f32>, !torch.vtensor<[32],f32> -> !torch.vtensor<[64,32],f32>
    %none = torch.constant.none
    %none_0 = torch.constant.none
    %int6 = torch.constant.int 6
    %cpu = torch.constant.device "cpu"
    %int0 = torch.constant.int 0
    torch.aten._assert_tensor_metadata %3, %none, %none_0, %int6, %cpu, %int0 : !torch.vtensor<[64,32],f32>, !torch.none, !torch.none, !torch.int, !torch.Device, !torch.int
    %int5 = torch.constant.int 5
    %4 = torch.prims.convert_element_type %3, %int5 : !torch.vtensor<[64,32],f32>, !torch.int -> !torch.vtensor<[64,32],f16>
    %5 = torch.aten.matmul %arg0, %4 : !torch.vtensor<[?,64],f16>, !torch.vtensor<[64,32],f16> -> !torch.vtensor<[?,32],f16>
    return %5 : !torch.vtensor<[?,32],f16>
  }
}
