module @module {
  func.func @main(%arg0: !torch.vtensor<[?,40],f32>, %arg1: !torch.vtensor<[?,24],f32>) -> !torch.vtensor<[24,40],f32> attributes {torch.assume_strict_symbolic_shapes} {
    %int1 = torch.constant.int 1
    %int0 = torch.constant.int 0
    %0 = torch.prim.ListConstruct %int1, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
    %1 = torch.aten.permute %arg0, %0 : !torch.vtensor<[?,40],f32>, !torch.list<int> -> !torch.vtensor<[40,?],f32>
    %2 = torch.aten.matmul %1, %arg1 : !torch.vtensor<[40,?],f32>, !torch.vtensor<[?,24],f32> -> !torch.vtensor<[40,24],f32>
    %int1_0 = torch.constant.int 1
    %int0_1 = torch.constant.int 0
    %3 = torch.prim.ListConstruct %int1_0, %int0_1 : (!torch.int, !torch.int) -> !torch.list<int>
    %4 = torch.aten.permute %2, %3 : !torch.vtensor<[40,24],f32>, !torch.list<int> -> !torch.vtensor<[24,40],f32>
    %int0_2 = torch.constant.int 0
    %5 = torch.aten.clone %4, %int0_2 : !torch.vtensor<[24,40],f32>, !torch.int -> !torch.vtensor<[24,40],f32>
    return %5 : !torch.vtensor<[24,40],f32>
  }
}
