module @module {
  func.func @main(%arg0: !torch.vtensor<[?,2,?,64],f16>, %arg1: !torch.vtensor<[?,2,?,64],f16>, %arg2: !torch.vtensor<[?,2,?,64],f16>) -> !torch.vtensor<[?,2,?,64],f16> attributes {torch.assume_strict_symbolic_shapes} {
    %int2 = torch.constant.int 2
    %0 = torch.aten.size.int %arg0, %int2 : !torch.vtensor<[?,2,?,64],f16>, !torch.int -> !torch.int
    %int-1 = torch.constant.int -1
    %int-2 = torch.constant.int -2
    %1 = torch.aten.transpose.int %arg1, %int-1, %int-2 : !torch.vtensor<[?,2,?,64],f16>, !torch.int, !torch.int -> !torch.vtensor<[?,2,64,?],f16>
    %2 = torch.aten.matmul %arg0, %1 : !torch.vtensor<[?,2,?,64],f16>, !torch.vtensor<[?,2,64,?],f16> -> !torch.vtensor<[?,2,?,?],f16>
    %float1.250000e-01 = torch.constant.float 1.250000e-01
    %3 = torch.aten.mul.Scalar %2, %float1.250000e-01 : !torch.vtensor<[?,2,?,?],f16>, !torch.float -> !torch.vtensor<[?,2,?,?],f16>
    %none = torch.constant.none
    %none_0 = torch.constant.none
    %cpu = torch.constant.device "cpu"
    %false = torch.constant.bool false
    %4 = torch.aten.arange %0, %none, %none_0, %cpu, %false : !torch.int, !torch.none, !torch.none, !torch.Device, !torch.bool -> !torch.vtensor<[?],si64>
    %int0 = torch.constant.int 0
    %5 = torch.aten.unsqueeze %4, %int0 : !torch.vtensor<[?],si64>, !torch.int -> !torch.vtensor<[1,?],si64>
    %int1 = torch.constant.int 1
    %int0_1 = torch.constant.int 0
    %int9223372036854775807 = torch.constant.int 9223372036854775807
    %int1_2 = torch.constant.int 1
    %6 = torch.aten.slice.Tensor %5, %int1, %int0_1, %int9223372036854775807, %int1_2 : !torch.vtensor<[1,?],si64>, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[1,?],si64>
    %none_3 = torch.constant.none
    %none_4 = torch.constant.none
    %cpu_5 = torch.constant.device "cpu"
    %false_6 = torch.constant.bool false
    %7 = torch.aten.arange %0, %none_3, %none_4, %cpu_5, %false_6 : !torch.int, !torch.none, !torch.none, !torch.Device, !torch.bool -> !torch.vtensor<[?],si64>
    %int0_7 = torch.constant.int 0
    %int0_8 = torch.constant.int 0
    %int9223372036854775807_9 = torch.constant.int 9223372036854775807
    %int1_10 = torch.constant.int 1
    %8 = torch.aten.slice.Tensor %7, %int0_7, %int0_8, %int9223372036854775807_9, %int1_10 : !torch.vtensor<[?],si64>, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[?],si64>
    %int1_11 = torch.constant.int 1
    %9 = torch.aten.unsqueeze %8, %int1_11 : !torch.vtensor<[?],si64>, !torch.int -> !torch.vtensor<[?,1],si64>
    %10 = torch.aten.gt.Tensor %6, %9 : !torch.vtensor<[1,?],si64>, !torch.vtensor<[?,1],si64> -> !torch.vtensor<[?,?],i1>
    %float-1.000000e04 = torch.constant.float -1.000000e+04
    %11 = torch.aten.where.ScalarSelf %10, %float-1.000000e04, %3 : !torch.vtensor<[?,?],i1>, !torch.float, !torch.vtensor<[?,2,?,?],f16> -> !torch.vtensor<[?,2,?,?],f16>
    %int-1_12 = torch.constant.int -1
    %none_13 = torch.constant.none
    %12 = torch.aten.softmax.int %11, %int-1_12, %none_13 : !torch.vtensor<[?,2,?,?],f16>, !torch.int, !torch.none -> !torch.vtensor<[?,2,?,?],f16>
    %13 = torch.aten.matmul %12, %arg2 : !torch.vtensor<[?,2,?,?],f16>, !torch.vtensor<[?,2,?,64],f16> -> !torch.vtensor<[?,2,?,64],f16>
    return %13 : !torch.vtensor<[?,2,?,64],f16>
  }
}
