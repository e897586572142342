module @module {
  func.func @main(%arg0: !torch.vtensor<[?,?,3],f32>, %arg1: !torch.vtensor<[3],f32>, %arg2: !torch.vtensor<[3],f32>) -> !torch.vtensor<[?,?,3],f32> attributes {torch.assume_strict_symbolic_shapes} {
    %int1 = torch.constant.int 1
    %0 = torch.aten.sub.Tensor %arg0, %arg1, %int1 : !torch.vtensor<[?,?,3],f32>, !torch.vtensor<[3],f32>, !torch.int -> !torch.vtensor<[?,?,3],f32>
    %1 = torch.aten.div.Tensor %0, %arg2 : !torch.vtensor<[?,?,3],f32>, !torch.vtensor<[3],f32> -> !torch.vtensor<[?,?,3],f32>
    return %1 : !torch.vtensor<[?,?,3],f32>
  }
}
