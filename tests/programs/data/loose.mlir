func.func @f(%a: !torch.vtensor<[?,?],f32>, %b: !torch.vtensor<[?,?],f32>, %s: !torch.float, %unused: !torch.vtensor<[?],si32>, %z: !torch.vtensor<[],f32>) -> !torch.vtensor<[?,?],f32> {
 %n = torch.symbolic_int "s0" {min_val = 2, max_val = 100} : !torch.int
 %m = torch.symbolic_int "s1" {min_val = 2, max_val = 100} : !torch.int
 torch.bind_symbolic_shape %a, [%n, %m], affine_map<()[s0, s1] -> (s0, s1 * 16)> : !torch.vtensor<[?,?],f32>
 %one = torch.constant.int 1
 %0 = torch.aten.add.Tensor %a, %b, %one : !torch.vtensor<[?,?],f32>, !torch.vtensor<[?,?],f32>, !torch.int -> !torch.vtensor<[?,?],f32>
 %1 = torch.aten.mul.Scalar %0, %s : !torch.vtensor<[?,?],f32>, !torch.float -> !torch.vtensor<[?,?],f32>
 %2 = torch.aten.mul.Tensor %1, %z : !torch.vtensor<[?,?],f32>, !torch.vtensor<[],f32> -> !torch.vtensor<[?,?],f32>
 return %2 : !torch.vtensor<[?,?],f32> }
