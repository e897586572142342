module @module {
  func.func @main(%arg0: !torch.vtensor<[?,6],bf16>, %arg1: !torch.vtensor<[?],bf16>) -> !torch.vtensor<[?],bf16> attributes {torch.assume_strict_symbolic_shapes} {
    %int-1 = torch.constant.int -1
    %0 = torch.prim.ListConstruct %int-1 : (!torch.int) -> !torch.list<int>
    %1 = torch.aten.view %arg0, %0 : !torch.vtensor<[?,6],bf16>, !torch.list<int> -> !torch.vtensor<[?],bf16>
    %int1 = torch.constant.int 1
    %2 = torch.aten.add.Tensor %1, %arg1, %int1 : !torch.vtensor<[?],bf16>, !torch.vtensor<[?],bf16>, !torch.int -> !torch.vtensor<[?],bf16>
    return %2 : !torch.vtensor<[?],bf16>
  }
}
