// Every part of bundle format 2: a named weight, an inline one, a setup that combines them, and a requirement.
util.global private @scale = #flow.parameter.named<"model"::"scale"> : tensor<12xf32>

func.func @main(%x: !torch.vtensor<[?,12],f32>, %y: !torch.vtensor<[?],f32>) -> !torch.vtensor<[?],f32>
    attributes {torch.assume_strict_symbolic_shapes} {
  %one = torch.constant.int 1
  %zero = torch.constant.int 0
  %steps = torch.vtensor.literal(dense<[0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0, 10.0, 11.0]> : tensor<12xf32>) : !torch.vtensor<[12],f32>
  %loaded = util.global.load @scale : tensor<12xf32>
  %scale = torch_c.from_builtin_tensor %loaded : tensor<12xf32> -> !torch.vtensor<[12],f32>
  %factor = torch.aten.mul.Tensor %scale, %steps : !torch.vtensor<[12],f32>, !torch.vtensor<[12],f32> -> !torch.vtensor<[12],f32>
  %scaled = torch.aten.mul.Tensor %x, %factor : !torch.vtensor<[?,12],f32>, !torch.vtensor<[12],f32> -> !torch.vtensor<[?,12],f32>
  %flat = torch.aten.flatten.using_ints %scaled, %zero, %one : !torch.vtensor<[?,12],f32>, !torch.int, !torch.int -> !torch.vtensor<[?],f32>
  %sum = torch.aten.add.Tensor %flat, %y, %one : !torch.vtensor<[?],f32>, !torch.vtensor<[?],f32>, !torch.int -> !torch.vtensor<[?],f32>
  return %sum : !torch.vtensor<[?],f32>
}
