module @module {
  func.func @main(%arg0: !torch.vtensor<[33,50],f32>, %arg1: !torch.vtensor<[33,21],f32>, %arg2: !torch.vtensor<[21,50],f32>) -> !torch.vtensor<[33,50],f32> attributes {torch.assume_strict_symbolic_shapes} {
    %0 = torch.aten.mm %arg1, %arg2 : !torch.vtensor<[33,21],f32>, !torch.vtensor<[21,50],f32> -> !torch.vtensor<[33,50],f32>
    %int2 = torch.constant.int 2
    %1 = torch.aten.mul.Scalar %0, %int2 : !torch.vtensor<[33,50],f32>, !torch.int -> !torch.vtensor<[33,50],f32>
    %float5.000000e-01 = torch.constant.float 5.000000e-01
    %2 = torch.aten.mul.Scalar %arg0, %float5.000000e-01 : !torch.vtensor<[33,50],f32>, !torch.float -> !torch.vtensor<[33,50],f32>
    %int1 = torch.constant.int 1
    %3 = torch.aten.add.Tensor %1, %2, %int1 : !torch.vtensor<[33,50],f32>, !torch.vtensor<[33,50],f32>, !torch.int -> !torch.vtensor<[33,50],f32>
    return %3 : !torch.vtensor<[33,50],f32>
  }
}
