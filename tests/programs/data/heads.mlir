module @module {
  func.func @main(%arg0: !torch.vtensor<[?,?,256],bf16>) -> !torch.vtensor<[?,4,?,64],bf16> attributes {torch.assume_strict_symbolic_shapes} {
    %int0 = torch.constant.int 0
    %0 = torch.aten.size.int %arg0, %int0 : !torch.vtensor<[?,?,256],bf16>, !torch.int -> !torch.int
    %int1 = torch.constant.int 1
    %1 = torch.aten.size.int %arg0, %int1 : !torch.vtensor<[?,?,256],bf16>, !torch.int -> !torch.int
    %int4 = torch.constant.int 4
    %int64 = torch.constant.int 64
    %2 = torch.prim.ListConstruct %0, %1, %int4, %int64 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
    %3 = torch.aten.view %arg0, %2 : !torch.vtensor<[?,?,256],bf16>, !torch.list<int> -> !torch.vtensor<[?,?,4,64],bf16>
    %int1_0 = torch.constant.int 1
    %int2 = torch.constant.int 2
    %4 = torch.aten.transpose.int %3, %int1_0, %int2 : !torch.vtensor<[?,?,4,64],bf16>, !torch.int, !torch.int -> !torch.vtensor<[?,4,?,64],bf16>
    %float1.250000e-01 = torch.constant.float 1.250000e-01
    %5 = torch.aten.mul.Scalar %4, %float1.250000e-01 : !torch.vtensor<[?,4,?,64],bf16>, !torch.float -> !torch.vtensor<[?,4,?,64],bf16>
    %int0_1 = torch.constant.int 0
    %6 = torch.aten.clone %5, %int0_1 : !torch.vtensor<[?,4,?,64],bf16>, !torch.int -> !torch.vtensor<[?,4,?,64],bf16>
    return %6 : !torch.vtensor<[?,4,?,64],bf16>
  }
}
