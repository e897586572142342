// Layers as PyTorch exports them. The benchmark compiles them with and without our schedules.
!rows = !torch.vtensor<[?,1536],bf16>
!wide = !torch.vtensor<[?,3072],bf16>
!bias = !torch.vtensor<[1536],bf16>
!square = !torch.vtensor<[8192,8192],bf16>
!up = !torch.vtensor<[3072,1536],bf16>
!down = !torch.vtensor<[1536,3072],bf16>

func.func @bias_relu(%x: !rows, %bias: !bias) -> !rows attributes {torch.assume_strict_symbolic_shapes} {
  %one = torch.constant.int 1
  %sum = torch.aten.add.Tensor %x, %bias, %one : !rows, !bias, !torch.int -> !rows
  %result = torch.aten.relu %sum : !rows -> !rows
  return %result : !rows
}

func.func @halves(%x: !wide) -> !rows attributes {torch.assume_strict_symbolic_shapes} {
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %middle = torch.constant.int 1536
  %end = torch.constant.int 3072
  %left = torch.aten.slice.Tensor %x, %one, %zero, %middle, %one : !wide, !torch.int, !torch.int, !torch.int, !torch.int -> !rows
  %right = torch.aten.slice.Tensor %x, %one, %middle, %end, %one : !wide, !torch.int, !torch.int, !torch.int, !torch.int -> !rows
  %result = torch.aten.mul.Tensor %left, %right : !rows, !rows -> !rows
  return %result : !rows
}

func.func @transpose_add(%x: !square, %y: !square) -> !square attributes {torch.assume_strict_symbolic_shapes} {
  %one = torch.constant.int 1
  %turned = torch.aten.t %x : !square -> !square
  %result = torch.aten.add.Tensor %turned, %y, %one : !square, !square, !torch.int -> !square
  return %result : !square
}

func.func @mlp(%x: !rows, %up: !up, %down: !down) -> !rows attributes {torch.assume_strict_symbolic_shapes} {
  %none = torch.constant.none
  %raised = torch.aten.linear %x, %up, %none : !rows, !up, !torch.none -> !wide
  %hidden = torch.aten.relu %raised : !wide -> !wide
  %result = torch.aten.linear %hidden, %down, %none : !wide, !down, !torch.none -> !rows
  return %result : !rows
}
