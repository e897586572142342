module @module {
  func.func @main(%arg0: !torch.vtensor<[?,300],ui8>) -> (!torch.vtensor<[?,300],f32>, !torch.vtensor<[?,300],ui8>) attributes {torch.assume_strict_symbolic_shapes} {
    %none = torch.constant.none
    %none_0 = torch.constant.none
    %int0 = torch.constant.int 0
    %cpu = torch.constant.device "cpu"
    %int0_1 = torch.constant.int 0
    torch.aten._assert_tensor_metadata %arg0, %none, %none_0, %int0, %cpu, %int0_1 : !torch.vtensor<[?,300],ui8>, !torch.none, !torch.none, !torch.int, !torch.Device, !torch.int
    %int6 = torch.constant.int 6
    %0 = torch.prims.convert_element_type %arg0, %int6 : !torch.vtensor<[?,300],ui8>, !torch.int -> !torch.vtensor<[?,300],f32>
    %int255 = torch.constant.int 255
    %1 = torch.aten.div.Scalar %0, %int255 : !torch.vtensor<[?,300],f32>, !torch.int -> !torch.vtensor<[?,300],f32>
    %int1 = torch.constant.int 1
    %int1_2 = torch.constant.int 1
    %2 = torch.aten.add.Scalar %arg0, %int1, %int1_2 : !torch.vtensor<[?,300],ui8>, !torch.int, !torch.int -> !torch.vtensor<[?,300],ui8>
    return %1, %2 : !torch.vtensor<[?,300],f32>, !torch.vtensor<[?,300],ui8>
  }
}
