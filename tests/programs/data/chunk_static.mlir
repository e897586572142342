module @module {
  func.func @main(%arg0: !torch.vtensor<[40,3072],bf16>) -> !torch.vtensor<[40,1536],bf16> attributes {torch.assume_strict_symbolic_shapes} {
    %int1536 = torch.constant.int 1536
    %int-1 = torch.constant.int -1
    %0 = torch.aten.split.Tensor %arg0, %int1536, %int-1 : !torch.vtensor<[40,3072],bf16>, !torch.int, !torch.int -> !torch.list<vtensor>
    %1:2 = torch.prim.ListUnpack %0 : !torch.list<vtensor> -> !torch.vtensor<[40,1536],bf16>, !torch.vtensor<[40,1536],bf16>
    %2 = torch.aten.silu %1#0 : !torch.vtensor<[40,1536],bf16> -> !torch.vtensor<[40,1536],bf16>
    %3 = torch.aten.mul.Tensor %2, %1#1 : !torch.vtensor<[40,1536],bf16>, !torch.vtensor<[40,1536],bf16> -> !torch.vtensor<[40,1536],bf16>
    return %3 : !torch.vtensor<[40,1536],bf16>
  }
}
