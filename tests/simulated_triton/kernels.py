"""The kinds of kernel that Triton's users write first."""

import triton
import triton.language as tl


@triton.jit
def add(x, y, out, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    tl.store(out + places, tl.load(x + places, inside) + tl.load(y + places, inside), inside)


@triton.jit
def add_without_a_mask(x, y, out, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    first = tl.load(x + places, places < count)
    second = tl.load(y + places)  # the fault
    tl.store(out + places, first + second, places < count)


@triton.jit
def softmax(x, out, rows, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=2):
        values = tl.load(x + row * width + columns, columns < width, other=float("-inf")).to(tl.float32)
        powers = tl.exp(values - tl.max(values, 0))
        tl.store(out + row * width + columns, powers / tl.sum(powers, 0), columns < width)


@triton.jit
def layer_norm(x, weight, bias, out, width, eps, BLOCK: tl.constexpr):
    start = tl.program_id(0) * width
    total, squares = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(x + start + columns, columns < width, other=0).to(tl.float32)
        total, squares = total + values, squares + values * values
    mean = tl.sum(total) / width
    scale = 1 / tl.sqrt(tl.sum(squares) / width - mean * mean + eps)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        inside = columns < width
        normal = (tl.load(x + start + columns, inside).to(tl.float32) - mean) * scale
        result = normal * tl.load(weight + columns, inside) + tl.load(bias + columns, inside)
        tl.store(out + start + columns, result, inside)


@triton.jit
def matmul(a, b, out, m, n, k, b_row, b_column, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr):
    rows = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)
    columns = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    total = tl.zeros((TILE_M, TILE_N), tl.int32 if a.dtype.element_ty.is_int() else tl.float32)
    for first in range(0, k, TILE_K):
        depth = first + tl.arange(0, TILE_K)
        left = tl.load(a + rows[:, None] * k + depth, (rows[:, None] < m) & (depth < k), other=0.0)
        right = tl.load(
            b + depth[:, None] * b_row + columns * b_column, (depth[:, None] < k) & (columns < n), other=0.0
        )
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    tl.store(out + rows[:, None] * n + columns, total, (rows[:, None] < m) & (columns < n))


@triton.jit
def causal_attention(q, k, v, out, length, scale, SIZE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr):
    head, features = tl.program_id(1) * length * SIZE, tl.arange(0, SIZE)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    queries = tl.load(q + head + rows[:, None] * SIZE + features, rows[:, None] < length, other=0)
    largest, total = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, SIZE], tl.float32)
    for first in range(0, tl.minimum(length, (tl.program_id(0) + 1) * ROWS), KEYS):
        keys = first + tl.arange(0, KEYS)
        places, inside = head + keys[:, None] * SIZE + features, keys[:, None] < length
        scores = tl.dot(queries, tl.load(k + places, inside, other=0).T) * (scale * 1.44269504)
        scores = tl.where(keys <= rows[:, None], scores, float("-inf"))
        raised = tl.maximum(largest, tl.max(scores, 1))
        powers, shrink = tl.exp2(scores - raised[:, None]), tl.exp2(largest - raised)
        total, largest = total * shrink + tl.sum(powers, 1), raised
        values = tl.load(v + places, inside, other=0)
        weighted = tl.dot(powers.to(values.dtype), values, weighted * shrink[:, None])
    tl.store(out + head + rows[:, None] * SIZE + features, weighted / total[:, None], rows[:, None] < length)


@triton.jit
def add_rows_atomically(x, buckets, sums, largest, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    values, bucket = tl.load(x + row * WIDTH + columns), tl.load(buckets + row)
    tl.atomic_add(sums + bucket * WIDTH + columns, values)
    tl.atomic_max(largest + bucket, tl.max(values.to(tl.float32)))


@triton.jit
def add_rows_under_a_lock(x, sums, lock, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    values = tl.load(x + tl.program_id(0) * WIDTH + columns)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(sums + columns, tl.load(sums + columns) + values)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@triton.jit
def convert(x, out, ROUNDING: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)
    tl.store(out + places, tl.load(x + places).to(out.dtype.element_ty, fp_downcast_rounding=ROUNDING))


@triton.jit
def dropout(x, out, share, seed, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + places, tl.where(tl.rand(seed, places) > share, tl.load(x + places) / (1 - share), 0))


@triton.jit
def copy_through_pointers(table, out, BLOCK: tl.constexpr):
    source = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.load(source + tl.arange(0, BLOCK)))


@triton.jit
def scale_tile(source, pair):
    out, factor = pair
    tile = source.load([0, 0])
    tl.store(out + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16), tile * factor)
