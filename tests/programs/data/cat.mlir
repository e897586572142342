module @module {
  func.func @main(%arg0: !torch.vtensor<[?,512],bf16>, %arg1: !torch.vtensor<[?,1024],bf16>) -> !torch.vtensor<[?,1536],bf16> attributes {torch.assume_strict_symbolic_shapes} {
    %int2 = torch.constant.int 2
    %0 = torch.aten.mul.Scalar %arg0, %int2 : !torch.vtensor<[?,512],bf16>, !torch.int -> !torch.vtensor<[?,512],bf16>
    %int1 = torch.constant.int 1
    %int1_0 = torch.constant.int 1
    %1 = torch.aten.add.Scalar %arg1, %int1, %int1_0 : !torch.vtensor<[?,1024],bf16>, !torch.int, !torch.int -> !torch.vtensor<[?,1024],bf16>
    %2 = torch.prim.ListConstruct %0, %1 : (!torch.vtensor<[?,512],bf16>, !torch.vtensor<[?,1024],bf16>) -> !torch.list<vtensor>
    %int-1 = torch.constant.int -1
    %3 = torch.aten.cat %2, %int-1 : !torch.list<vtensor>, !torch.int -> !torch.vtensor<[?,1536],bf16>
    return %3 : !torch.vtensor<[?,1536],bf16>
  }
}
