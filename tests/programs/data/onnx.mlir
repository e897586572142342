module { func.func @main_graph(%a: !torch.vtensor<[?,64],f32>, %w: !torch.vtensor<[64,32],f32>, %b: !torch.vtensor<[32],f32>) -> !torch.vtensor<[?,32],f32> attributes {torch.onnx_meta.ir_version = 8 : si64, torch.onnx_meta.opset_version = 17 : si64, torch.onnx_meta.producer_name = "x", torch.onnx_meta.producer_version = ""} {
 %0 = torch.operator "onnx.MatMul"(%a, %w) : (!torch.vtensor<[?,64],f32>, !torch.vtensor<[64,32],f32>) -> !torch.vtensor<[?,32],f32>
 %1 = torch.operator "onnx.Add"(%0, %b) : (!torch.vtensor<[?,32],f32>, !torch.vtensor<[32],f32>) -> !torch.vtensor<[?,32],f32>
 %2 = torch.operator "onnx.Mul"(%1, %1) : (!torch.vtensor<[?,32],f32>, !torch.vtensor<[?,32],f32>) -> !torch.vtensor<[?,32],f32>
 return %2 : !torch.vtensor<[?,32],f32> } }
