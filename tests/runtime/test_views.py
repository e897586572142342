"""out=, in place, overlap and broadcasting, on every kind of device."""

import pytest
import torch

import wavesmith as ws

SWAP = ws.elementwise("b + 0, a + 0")
STEP = ws.elementwise("a + b, b * 2")


def numbers(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).view(shape)


def test_in_place(place):
    x = place.put(numbers(5000))
    assert place.call(ws.add, x, x, out=x) is x
    assert torch.equal(x.cpu(), numbers(5000) * 2)


def test_in_place_on_ragged_rows(place):
    room = place.put(numbers(9, 64))
    place.call(ws.add, room[:, :37], place.put(numbers(37)), out=room[:, :37])
    expected = numbers(9, 64)
    expected[:, :37] += numbers(37)
    assert torch.equal(room.cpu(), expected)


@pytest.mark.parametrize("shift", [4, -4])
def test_a_partial_overlap_reads_the_old_values(place, shift):
    x = place.put(numbers(20008))
    place.call(ws.add, x[4:-4], x[4:-4], out=x[4 + shift : 20004 + shift])
    assert torch.equal(x[4 + shift : 20004 + shift].cpu(), numbers(20008)[4:-4] * 2)


def test_a_broadcast_row_of_the_result_keeps_its_old_values(place):
    x = place.put(numbers(200, 64))
    place.call(ws.add, x, x[0], out=x)
    assert torch.equal(x.cpu(), numbers(200, 64) + numbers(64))


def test_a_transpose_of_the_result_keeps_its_old_values(place):
    x = place.put(numbers(96, 96))
    place.call(ws.add, x, x.T, out=x)
    assert torch.equal(x.cpu(), numbers(96, 96) + numbers(96, 96).T)


@pytest.mark.parametrize("kernel, first, second", [(SWAP, (0, 1), (1, 0)), (STEP, (1, 1), (0, 2))])
def test_several_results_in_place(place, kernel, first, second):
    old_a, old_b = numbers(5000), numbers(5000) * -3
    a, b = place.put(old_a.clone()), place.put(old_b.clone())
    place.call(kernel, a=a, b=b, out=(a, b))
    assert torch.equal(a.cpu(), first[0] * old_a + first[1] * old_b)
    assert torch.equal(b.cpu(), second[0] * old_a + second[1] * old_b)


def test_results_may_interleave(place):
    room = place.put(torch.zeros(300, 2))
    place.call(SWAP, a=place.put(numbers(300)), b=place.put(-numbers(300)), out=(room[:, 0], room[:, 1]))
    assert torch.equal(room.cpu(), torch.stack([-numbers(300), numbers(300)], dim=1))


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.int64], ids=str)
def test_a_strided_input_beside_vectors(every_place, dtype):
    x = (numbers(96, 96) % 100).to(dtype)
    line = x.flatten()
    assert torch.equal(every_place.run(ws.add, line[::2], line[:4608]), line[::2] + line[:4608])
    assert torch.equal(every_place.run(ws.add, x, x.T), x + x.T)


def test_an_outer_product(place):
    assert torch.equal(place.run(ws.mul, numbers(70, 1), numbers(48)), numbers(70, 1) * numbers(48))


def test_more_dimensions_than_any_variant(place):
    x = numbers(*[2] * 8).permute(7, 5, 3, 1, 6, 4, 2, 0)
    assert torch.equal(place.run(ws.add, numbers(*[2] * 8), x), numbers(*[2] * 8) + x)


def test_a_transposed_input_gives_a_transposed_result(place):
    x = numbers(40, 50).T
    result = place.call(ws.add, place.put(x), place.put(x))
    assert result.stride() == (x + x).stride()
    assert torch.equal(result.cpu(), x + x)


def test_no_elements(place):
    assert place.run(ws.add, numbers(0, 7), numbers(7)).shape == (0, 7)


def test_out_of_another_float_type_gets_the_result_rounded(place):
    out = place.put(torch.zeros(100, dtype=torch.float64))
    place.call(ws.div, place.put(numbers(100)), 3, out=out)
    assert torch.equal(out.cpu(), (numbers(100) / 3).double())


def test_the_most_arrays_and_scalars_that_a_kernel_takes(place):
    arrays = {f"x{i}": numbers(6, 40)[:, :32] + i if i % 2 else numbers(32) for i in range(15)}
    scalars = {f"s{i}": float(i) for i in range(7)}
    result = place.run(ws.elementwise(" + ".join([*arrays, *scalars])), **arrays, **scalars)
    assert torch.equal(result, sum(arrays.values()) + sum(scalars.values()))
