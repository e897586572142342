module @module {
  func.func @main(%arg0: !torch.vtensor<[?,?],f32>) -> !torch.vtensor<[?,?],f32> attributes {torch.assume_strict_symbolic_shapes} {
    %int0 = torch.constant.int 0
    %int0_0 = torch.constant.int 0
    %int9223372036854775807 = torch.constant.int 9223372036854775807
    %int1 = torch.constant.int 1
    %0 = torch.aten.slice.Tensor %arg0, %int0, %int0_0, %int9223372036854775807, %int1 : !torch.vtensor<[?,?],f32>, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[?,?],f32>
    %int1_1 = torch.constant.int 1
    %int1_2 = torch.constant.int 1
    %int9223372036854775807_3 = torch.constant.int 9223372036854775807
    %int1_4 = torch.constant.int 1
    %1 = torch.aten.slice.Tensor %0, %int1_1, %int1_2, %int9223372036854775807_3, %int1_4 : !torch.vtensor<[?,?],f32>, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[?,?],f32>
    %int0_5 = torch.constant.int 0
    %int0_6 = torch.constant.int 0
    %int9223372036854775807_7 = torch.constant.int 9223372036854775807
    %int1_8 = torch.constant.int 1
    %2 = torch.aten.slice.Tensor %arg0, %int0_5, %int0_6, %int9223372036854775807_7, %int1_8 : !torch.vtensor<[?,?],f32>, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[?,?],f32>
    %int1_9 = torch.constant.int 1
    %int0_10 = torch.constant.int 0
    %int-1 = torch.constant.int -1
    %int1_11 = torch.constant.int 1
    %3 = torch.aten.slice.Tensor %2, %int1_9, %int0_10, %int-1, %int1_11 : !torch.vtensor<[?,?],f32>, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[?,?],f32>
    %int1_12 = torch.constant.int 1
    %4 = torch.aten.sub.Tensor %1, %3, %int1_12 : !torch.vtensor<[?,?],f32>, !torch.vtensor<[?,?],f32>, !torch.int -> !torch.vtensor<[?,?],f32>
    return %4 : !torch.vtensor<[?,?],f32>
  }
}
