// A gated feed-forward layer with a residual, in the form that iree-turbine exports from PyTorch.
// The number of tokens is dynamic, and the weights are loaded by name. run_model.py runs it.
module @module {
  util.global private @up = #flow.parameter.named<"model"::"up.weight"> : tensor<512x128xbf16>
  util.global private @down = #flow.parameter.named<"model"::"down.weight"> : tensor<128x256xbf16>

  func.func @main(%x: !torch.vtensor<[?,128],bf16>) -> !torch.vtensor<[?,128],bf16>
      attributes {torch.assume_strict_symbolic_shapes} {
    %none = torch.constant.none
    %int0 = torch.constant.int 0
    %int1 = torch.constant.int 1
    %int256 = torch.constant.int 256
    %int512 = torch.constant.int 512
    %up_tensor = util.global.load @up : tensor<512x128xbf16>
    %up = torch_c.from_builtin_tensor %up_tensor : tensor<512x128xbf16> -> !torch.vtensor<[512,128],bf16>
    %down_tensor = util.global.load @down : tensor<128x256xbf16>
    %down = torch_c.from_builtin_tensor %down_tensor : tensor<128x256xbf16> -> !torch.vtensor<[128,256],bf16>

    %both = torch.aten.linear %x, %up, %none
        : !torch.vtensor<[?,128],bf16>, !torch.vtensor<[512,128],bf16>, !torch.none -> !torch.vtensor<[?,512],bf16>
    %gate = torch.aten.slice.Tensor %both, %int1, %int0, %int256, %int1
        : !torch.vtensor<[?,512],bf16>, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[?,256],bf16>
    %value = torch.aten.slice.Tensor %both, %int1, %int256, %int512, %int1
        : !torch.vtensor<[?,512],bf16>, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[?,256],bf16>
    %opened = torch.aten.silu %gate : !torch.vtensor<[?,256],bf16> -> !torch.vtensor<[?,256],bf16>
    %hidden = torch.aten.mul.Tensor %opened, %value
        : !torch.vtensor<[?,256],bf16>, !torch.vtensor<[?,256],bf16> -> !torch.vtensor<[?,256],bf16>
    %change = torch.aten.linear %hidden, %down, %none
        : !torch.vtensor<[?,256],bf16>, !torch.vtensor<[128,256],bf16>, !torch.none -> !torch.vtensor<[?,128],bf16>
    %result = torch.aten.add.Tensor %x, %change, %int1
        : !torch.vtensor<[?,128],bf16>, !torch.vtensor<[?,128],bf16>, !torch.int -> !torch.vtensor<[?,128],bf16>
    return %result : !torch.vtensor<[?,128],bf16>
  }
}
