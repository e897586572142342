module @module {
  func.func @main(%arg0: !torch.vtensor<[?,?],bf16>, %arg1: !torch.vtensor<[?,?],bf16>) -> !torch.vtensor<[?,?],bf16> attributes {torch.assume_strict_symbolic_shapes} {
    %int0 = torch.constant.int 0
    %0 = torch.aten.size.int %arg0, %int0 : !torch.vtensor<[?,?],bf16>, !torch.int -> !torch.int
    %int1 = torch.constant.int 1
    %1 = torch.aten.size.int %arg0, %int1 : !torch.vtensor<[?,?],bf16>, !torch.int -> !torch.int
    %2 = torch.prim.ListConstruct %1, %0 : (!torch.int, !torch.int) -> !torch.list<int>
    %3 = torch.aten.view %arg0, %2 : !torch.vtensor<[?,?],bf16>, !torch.list<int> -> !torch.vtensor<[?,?],bf16>
    %int1_0 = torch.constant.int 1
    %4 = torch.aten.add.Tensor %3, %arg1, %int1_0 : !torch.vtensor<[?,?],bf16>, !torch.vtensor<[?,?],bf16>, !torch.int -> !torch.vtensor<[?,?],bf16>
    return %4 : !torch.vtensor<[?,?],bf16>
  }
}
