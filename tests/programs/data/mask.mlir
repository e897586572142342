module @module {
  func.func @main(%arg0: !torch.vtensor<[?,?,?],bf16>) -> !torch.vtensor<[?,?,?],bf16> attributes {torch.assume_strict_symbolic_shapes} {
    %int1 = torch.constant.int 1
    %0 = torch.aten.size.int %arg0, %int1 : !torch.vtensor<[?,?,?],bf16>, !torch.int -> !torch.int
    %1 = torch.prim.ListConstruct %0, %0 : (!torch.int, !torch.int) -> !torch.list<int>
    %none = torch.constant.none
    %none_0 = torch.constant.none
    %cpu = torch.constant.device "cpu"
    %false = torch.constant.bool false
    %2 = torch.aten.ones %1, %none, %none_0, %cpu, %false : !torch.list<int>, !torch.none, !torch.none, !torch.Device, !torch.bool -> !torch.vtensor<[?,?],f32>
    %int1_1 = torch.constant.int 1
    %3 = torch.aten.triu %2, %int1_1 : !torch.vtensor<[?,?],f32>, !torch.int -> !torch.vtensor<[?,?],f32>
    %int0 = torch.constant.int 0
    %4 = torch.aten.gt.Scalar %3, %int0 : !torch.vtensor<[?,?],f32>, !torch.int -> !torch.vtensor<[?,?],i1>
    %float-1.000000e04 = torch.constant.float -1.000000e+04
    %5 = torch.aten.where.ScalarSelf %4, %float-1.000000e04, %arg0 : !torch.vtensor<[?,?],i1>, !torch.float, !torch.vtensor<[?,?,?],bf16> -> !torch.vtensor<[?,?,?],bf16>
    return %5 : !torch.vtensor<[?,?,?],bf16>
  }
}
