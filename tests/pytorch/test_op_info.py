"""PyTorch's own samples of every op that the backend has a rule for, beside eager."""

import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from hosting import compiled, fresh_dynamo, torch_device  # noqa: F401
from wavesmith.pytorch.rules import RULES

with warnings.catch_warnings(action="ignore"):
    from torch.testing._internal.common_methods_invocations import op_db

# Ops that PyTorch writes in terms of those with rules.
COMPOSED = {"addcmul", "addcdiv", "lerp", "relu6", "square", "true_divide", "linear", "matmul", "to", "threshold"}
COMPOSED |= {"softmax", "log_softmax", "logsumexp", "var", "var_mean", "std", "linalg.vector_norm", "normalize"}
COMPOSED |= {"layer_norm", "native_layer_norm", "rms_norm", "nll_loss", "cross_entropy"}
COMPOSED |= {
    "cat",
    "stack",
    "constant_pad_nd",
    "embedding",
    "index_select",
    "gather",
    "arange",
    "index_put",
    "index_copy",
}
OPS = {op.full_name: op for op in op_db if op.name.removeprefix("nn.functional.") in {*RULES, *COMPOSED}}
TYPES = ["float32", "bfloat16", "float16", "float64", "int64", "int32", "uint8", "bool"]
CASES = [(name, dtype) for name, op in OPS.items() for dtype in TYPES if getattr(torch, dtype) in op.dtypes]
SAMPLE = [("remainder", "int32"), ("nn.functional.gelu", "float32"), ("clamp", "float16"), ("lt", "bfloat16")]
SAMPLE += [("argmax", "int64"), ("softmax", "bfloat16"), ("cat", "uint8"), ("index_select", "float16")]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 3.0, -3.0, 6.0, 0.5, 2.5, 1e-40, 20.5, -100.0, 1e4, torch.inf, -torch.inf, torch.nan]


def test_pytorch_has_samples_for_the_rules():
    internal = {"_to_copy", "convert_element_type", "index", "hardtanh_backward", "threshold_backward"}
    internal |= {"_softmax", "_int_mm", "_scaled_mm", "copy"}
    assert RULES.keys() - {op.name.removeprefix("nn.functional.") for op in OPS.values()} == internal


def samples(op, dtype, device):
    """Those that eager takes, and for a function of one value its edges too."""
    calls = [((each.input, *each.args), each.kwargs) for each in op.sample_inputs(device, dtype)]
    if dtype.is_floating_point and calls and len(calls[0][0]) == 1 and isinstance(calls[0][0][0], torch.Tensor):
        named = calls[0][1] | ({"dim": 0} if "dim" in calls[0][1] else {})
        calls.append(((torch.tensor(SPECIAL * 8, dtype=dtype, device=device),), named))
    if op.name.endswith("layer_norm"):  # for rows of one element, eager gives rounding noise in place of 0
        calls = [call for call in calls if call[0][1] != (1,)]
    if op.name == "masked_select":  # PyTorch's own tracing bounds the count wrongly when the items broadcast
        calls = [call for call in calls if call[0][0].shape == torch.broadcast_tensors(*call[0])[0].shape]
    if op.name in ("addcmul", "addcdiv") and dtype.itemsize == 2:  # Dynamo splits these into ops that each round
        calls = [call for call in calls if "value" not in call[1]]
    return [call for call in calls if not any(map(call[1].get, ("inplace", "max_norm", "sparse")))]


@pytest.mark.parametrize(
    "name, dtype", [case if case in SAMPLE else pytest.param(*case, marks=pytest.mark.full) for case in CASES]
)
def test_an_op_agrees_with_eager(real_place, name, dtype):
    op, dtype, device = OPS[name], getattr(torch, dtype), torch_device(real_place)
    if dtype not in op.supported_dtypes(device.type):
        pytest.skip("PyTorch has no such op on this device")
    calls, run = samples(op, dtype, device), op.get_op()
    is_loss = name.endswith(("nll_loss", "cross_entropy"))  # whose weights have no gradient
    has_gradients = op.supports_autograd and dtype == torch.float32

    def as_leaf(each):
        return each.detach().requires_grad_() if isinstance(each, torch.Tensor) and each.dtype == dtype else each

    def every_call(calls):
        return [run(*args, **named) for args, named in calls]

    def outcome(function):
        given = calls
        if has_gradients:
            given = [(tree_map(as_leaf, args), named if is_loss else tree_map(as_leaf, named)) for args, named in calls]
        results = function(given)
        inputs = [each for each in tree_leaves(given) if isinstance(each, torch.Tensor) and each.requires_grad]
        sums = [each for each in tree_leaves(results) if each.requires_grad and each.is_floating_point()]
        ones = [torch.full_like(each, 1.5) for each in sums]
        return results, torch.autograd.grad(sums, inputs, ones, materialize_grads=True) if sums else ()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        found = outcome(compiled(every_call, real_place, dynamic=False))
    # With AVX-512, oneDNN's GELU of infinity is NaN.
    with torch.backends.mkldnn.flags(enabled="gelu" not in name, allow_tf32=None):
        expected = outcome(every_call)
    is_product = name.removeprefix("nn.functional.").split(".")[0] in ("mm", "bmm", "addmm", "matmul", "linear")
    epsilon = torch.finfo(dtype).eps if dtype.is_floating_point else 0
    for ours, eagers in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        size = float(eagers.detach().abs().max()) if is_product and eagers.numel() else 0
        tolerance = {"rtol": 4 * epsilon, "atol": 4 * epsilon * size} if size and epsilon else {}
        if name == "log_softmax" and dtype.itemsize == 2 and device.type == "cpu":  # eager rounds the sum there
            tolerance = {"rtol": 2 * epsilon, "atol": epsilon}
        tolerance = tolerance or ({"rtol": 2e-5, "atol": 1e-5} if has_gradients else {})  # 1 - x * x is one FMA
        torch.testing.assert_close(ours, eagers, equal_nan=True, **tolerance)
