// What every launcher that `wavesmith export` writes has in common. Only their sources include it.
// A source defines WS_HIP or WS_CUDA first. The driver's few functions are declared here, so no SDK header is needed.
#include <float.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#if LDBL_MANT_DIG < 64
#error "integer scalars are worked out in a long double, which must hold 64 bits"
#endif

enum { WS_ALIGNMENT = 64, WS_MOST_AXES = 16, WS_MOST_PARAMETERS = 256 };
#define WS_MOST_ELEMENTS (INT64_C(1) << 30)

typedef struct {
  uintptr_t address;
  int64_t item, rank, sizes[WS_MOST_AXES], strides[WS_MOST_AXES];
  const int64_t *shape;  // before its axes were merged
  int64_t shape_rank;
  long double number;  // if it is a scalar
} ws_view;

// A call is gone through twice: first dry, which finds every error of the caller's and the scratch that it needs.
typedef struct {
  int error, is_dry;
  void *stream;
  uintptr_t scratch, weights;
  int64_t taken, units;
  unsigned long long context;
} ws_call;

typedef struct {
  const uint64_t *image;
  const char *symbol;
  unsigned block[3], shared_bytes;
} ws_dispatch;

static inline int64_t ws_fail(ws_call *c, int error) {
  if (!c->error) c->error = error;
  return 0;
}

// The driver.

#ifdef WS_HIP
int hipGetDevice(int *device);
int hipDeviceGetAttribute(int *value, int attribute, int device);
int hipModuleLoadData(void **module, const void *image);
int hipModuleGetFunction(void **function, void *module, const char *name);
int hipModuleLaunchKernel(void *function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned shared_bytes,
                          void *stream, void **parameters, void **extra);
int hipMemcpyAsync(void *to, const void *from, size_t length, int kind, void *stream);
#define WS_LOAD hipModuleLoadData
#define WS_FUNCTION hipModuleGetFunction
#define WS_LAUNCH hipModuleLaunchKernel
#define WS_COPY(to, from, length, stream) hipMemcpyAsync((void *)(to), (void *)(from), length, 4, stream)
#define WS_ALLOW_SHARED(function, bytes) 0

static inline int ws_find_device(ws_call *c) {
  int device = 0, units = 0, status = hipGetDevice(&device);
  const char *pairs = getenv("GPU_ENABLE_WGP_MODE");  // on a Radeon, HIP counts pairs of CUs unless this is 0
  if (!status) status = hipDeviceGetAttribute(&units, 63, device);
  c->context = (unsigned long long)device;
  c->units = units * (WS_HIP > 9 && !(pairs && !strcmp(pairs, "0")) ? 2 : 1);
  return status;
}
#else
int cuCtxGetId(void *context, unsigned long long *id);
int cuCtxGetDevice(int *device);
int cuDeviceGetAttribute(int *value, int attribute, int device);
int cuModuleLoadData(void **module, const void *image);
int cuModuleGetFunction(void **function, void *module, const char *name);
int cuFuncSetAttribute(void *function, int attribute, int value);
int cuLaunchKernel(void *function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned shared_bytes,
                   void *stream, void **parameters, void **extra);
int cuMemcpyAsync(unsigned long long to, unsigned long long from, size_t length, void *stream);
#define WS_LOAD cuModuleLoadData
#define WS_FUNCTION cuModuleGetFunction
#define WS_LAUNCH cuLaunchKernel
#define WS_COPY cuMemcpyAsync
#define WS_ALLOW_SHARED(function, bytes) cuFuncSetAttribute(function, 8, (int)(bytes))

static inline int ws_find_device(ws_call *c) {
  int device = 0, units = 0, status = cuCtxGetId(NULL, &c->context);
  if (!status) status = cuCtxGetDevice(&device);
  if (!status) status = cuDeviceGetAttribute(&units, 16, device);
  c->units = units;
  return status;
}
#endif

static inline ws_call ws_begin(void *stream, const void *scratch, const void *weights) {
  ws_call c = {0, 1, stream, (uintptr_t)scratch, (uintptr_t)weights, 0, 0, 0};
  c.error = ws_find_device(&c);
  if (c.units < 1) c.units = 1;
  if ((c.scratch | c.weights) % WS_ALIGNMENT) ws_fail(&c, WAVESMITH_MISALIGNED);
  return c;
}

// Modules are never unloaded: that would ruin any graph capture under way.
static inline void *ws_function(ws_call *c, const ws_dispatch *dispatch) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static struct loaded {
    struct loaded *next;
    unsigned long long context;
    const ws_dispatch *dispatch;
    void *module, *function;
  } *first;
  struct loaded found = {NULL, c->context, dispatch, NULL, NULL}, *each;
  pthread_mutex_lock(&lock);
  for (each = found.next = first; each && !found.function; each = each->next) {
    if (each->context == c->context && each->dispatch->image == dispatch->image) found.module = each->module;
    if (each->context == c->context && each->dispatch == dispatch) found.function = each->function;
  }
  if (!found.function) {
    if (!found.module) ws_fail(c, WS_LOAD(&found.module, dispatch->image));
    if (!c->error) ws_fail(c, WS_FUNCTION(&found.function, found.module, dispatch->symbol));
    if (!c->error && dispatch->shared_bytes) ws_fail(c, WS_ALLOW_SHARED(found.function, dispatch->shared_bytes));
    if (!c->error && (each = malloc(sizeof found))) *(first = each) = found;
  }
  pthread_mutex_unlock(&lock);
  return found.function;
}

// `words` are the bindings and then the constants, of which the driver reads the low halves.
static inline void ws_launch(ws_call *c, const ws_dispatch *dispatch, const int64_t *grid, int count, uint64_t *words) {
  void *parameters[WS_MOST_PARAMETERS], *function;
  const unsigned *block = dispatch->block;
  if (!grid[0] || !grid[1] || !grid[2]) return;
  for (int axis = 0; axis < 3; axis++)
    if (grid[axis] < 0 || grid[axis] >> (axis ? 16 : 31) || grid[axis] * block[axis] >> 32) ws_fail(c, WAVESMITH_TOO_LARGE);
  if (c->error || c->is_dry) return;
  for (int i = 0; i < count; i++) parameters[i] = &words[i];
  function = ws_function(c, dispatch);
  if (!c->error)
    c->error = WS_LAUNCH(function, (unsigned)grid[0], (unsigned)grid[1], (unsigned)grid[2], block[0], block[1], block[2],
                         dispatch->shared_bytes, c->stream, parameters, NULL);
}

static inline uintptr_t ws_copy(ws_call *c, uintptr_t to, uintptr_t from, int64_t length) {
  if (!c->error && !c->is_dry && length && to != from) c->error = WS_COPY(to, from, (size_t)length, c->stream);
  return to;
}

static inline uintptr_t ws_take(ws_call *c, int64_t length) {
  uintptr_t start = c->scratch + (uintptr_t)c->taken;
  c->taken += (length + 255) / 256 * 256;
  return start;
}

// The leaves of a formula. A negative axis counts from the last.

static inline int64_t ws_along(const int64_t *numbers, int64_t rank, int axis, int64_t otherwise) {
  return axis < -rank ? otherwise : numbers[axis < 0 ? rank + axis : axis];
}
static inline int64_t ws_argument(const ws_view *x) { return (int64_t)x->number; }
static inline int64_t ws_size(const ws_view *x, int axis) { return ws_along(x->sizes, x->rank, axis, 1); }
static inline int64_t ws_stride(const ws_view *x, int axis) { return ws_along(x->strides, x->rank, axis, 0); }
static inline int64_t ws_extent(const ws_view *x, int axis) { return ws_along(x->shape, x->shape_rank, axis, 1); }
static inline int64_t ws_rank(const ws_view *x) { return x->shape_rank; }
static inline int64_t ws_misalignment(const ws_view *x) { return (int64_t)(x->address % WS_ALIGNMENT); }
static inline int64_t ws_count(const ws_view *x) {
  uint64_t count = 1;
  for (int axis = 0; axis < x->rank; axis++) count *= (uint64_t)x->sizes[axis];
  return (int64_t)count;
}
static inline int64_t ws_reach(const ws_view *x) {
  uint64_t reach = 1;
  for (int axis = 0; axis < x->rank; axis++) reach += (uint64_t)(x->sizes[axis] - 1) * (uint64_t)x->strides[axis];
  return ws_count(x) ? (int64_t)reach : 0;
}
static inline int64_t ws_dense(const ws_view *x) {
  int64_t step = 1, is_dense = 1;
  for (int64_t axis = x->rank - 1; axis >= 0 && ws_count(x); step *= x->sizes[axis--])
    is_dense &= x->sizes[axis] == 1 || x->strides[axis] == step;
  return is_dense;
}
static inline int64_t ws_offset(const ws_view *x) { return ws_count(x) ? ws_misalignment(x) / x->item : 0; }
static inline int64_t ws_span(const ws_view *x) { return ws_offset(x) + ws_reach(x); }

// The operations of a formula, on 64-bit integers that wrap.

#define WS_OPERATION(name, value) \
  static inline int64_t ws_##name(ws_call *c, int64_t a, int64_t b) { \
    const uint64_t ua = (uint64_t)a, ub = (uint64_t)b; \
    (void)c, (void)ua, (void)ub; \
    return (int64_t)(value); \
  }
#define WS_DIVISION(name, value) WS_OPERATION(name, b ? (int64_t)(value) : ws_fail(c, WAVESMITH_BAD_SIZE))
WS_OPERATION(add, ua + ub)
WS_OPERATION(sub, ua - ub)
WS_OPERATION(mul, ua * ub)
WS_DIVISION(divs, b == -1 ? (int64_t)-ua : a / b)
WS_DIVISION(rems, b == -1 ? 0 : a % b)
WS_DIVISION(divu, ua / ub)
WS_DIVISION(remu, ua % ub)
WS_DIVISION(ceildivs, ws_divs(c, a, b) + (ws_rems(c, a, b) && (a < 0) == (b < 0)))
WS_DIVISION(floordivs, ws_divs(c, a, b) - (ws_rems(c, a, b) && (a < 0) != (b < 0)))
WS_DIVISION(ceildivu, ua / ub + (ua % ub != 0))
WS_OPERATION(mins, a < b ? a : b)
WS_OPERATION(maxs, a > b ? a : b)
WS_OPERATION(minu, ua < ub ? a : b)
WS_OPERATION(maxu, ua > ub ? a : b)
WS_OPERATION(and, a & b)
WS_OPERATION(or, a | b)
WS_OPERATION(xor, a ^ b)
WS_OPERATION(shl, ua << (b & 63))
WS_OPERATION(shrs, a >> (b & 63))
WS_OPERATION(shru, ua >> (b & 63))
WS_OPERATION(eq, a == b)
WS_OPERATION(lts, a < b)
WS_OPERATION(ltu, ua < ub)
WS_OPERATION(zero_extend, ua << (64 - b) >> (64 - b))
WS_OPERATION(sign_extend, (int64_t)(ua << (64 - b)) >> (64 - b))
#define ws_select(c, condition, a, b) ((condition) ? (a) : (b))

// The arithmetic among integer scalars. It follows Python, and refuses what passes 64 bits on the way.

#define WS_REFUSED ((long double)ws_fail(c, WAVESMITH_BAD_SCALAR))
static inline long double ws_exact(ws_call *c, long double a) { return fabsl(a) < 0x1p64L ? a : WS_REFUSED; }
static inline int64_t ws_bits(ws_call *c, long double a) { return (int64_t)(a >= -0x1p63L && a < 0x1p63L ? a : WS_REFUSED); }
#define WS_UNARY(name, value) \
  static inline long double ws_scalar_##name(ws_call *c, long double a) { return ws_exact(c, value); }
#define WS_BINARY(name, value) \
  static inline long double ws_scalar_##name(ws_call *c, long double a, long double b) { return ws_exact(c, value); }
WS_BINARY(add, a + b)
WS_BINARY(sub, a - b)
WS_BINARY(mul, a * b)
WS_BINARY(and, ws_bits(c, a) & ws_bits(c, b))
WS_BINARY(or, ws_bits(c, a) | ws_bits(c, b))
WS_BINARY(xor, ws_bits(c, a) ^ ws_bits(c, b))
WS_BINARY(shl, b < 0 ? WS_REFUSED : ldexpl(a, (int)fminl(b, 64)))
WS_BINARY(shr, b < 0 ? WS_REFUSED : floorl(ldexpl(a, -(int)fminl(b, 64))))
WS_BINARY(pow, b < 0 ? WS_REFUSED : !b ? 1 : (fmodl(b, 2) ? a : 1) * (b < 2 ? 1 : ws_scalar_pow(c, a * a, floorl(b / 2))))
WS_BINARY(fmod, b ? fmodl(a, b) : 0)
WS_BINARY(mod, ws_scalar_fmod(c, a, b) + (ws_scalar_fmod(c, a, b) * b < 0) * b)
WS_BINARY(floordiv, b ? (a - fmodl(a, b)) / b - (fmodl(a, b) * b < 0) : 0)
WS_BINARY(minimum, fminl(a, b))
WS_BINARY(maximum, fmaxl(a, b))
WS_BINARY(eq, a == b)
WS_BINARY(ne, a != b)
WS_BINARY(lt, a < b)
WS_BINARY(le, a <= b)
WS_BINARY(gt, a > b)
WS_BINARY(ge, a >= b)
WS_BINARY(logical_and, a && b)
WS_BINARY(logical_or, a || b)
WS_UNARY(logical_not, !a)
WS_UNARY(neg, -a)
WS_UNARY(abs, fabsl(a))
WS_UNARY(invert, -a - 1)
WS_UNARY(square, a * a)
WS_UNARY(sign, (a > 0) - (a < 0))
WS_UNARY(relu, fmaxl(a, 0))
WS_UNARY(floor, a)
WS_UNARY(ceil, a)
WS_UNARY(trunc, a)
WS_UNARY(round, a)
WS_UNARY(low_bits, a >= 0x1p63L ? a - 0x1p64L : a < -0x1p63L ? a + 0x1p64L : a)
#define ws_scalar_float(c, a) (a)
#define ws_scalar_where(c, condition, a, b) ((condition) ? (a) : (b))
static inline long double ws_scalar_within(ws_call *c, long double a, long double low, long double high) {
  return low <= a && a <= high ? a : WS_REFUSED;
}
static inline long double ws_as_i64(long double a) { return a; }
static inline long double ws_as_f64(long double a) {
  union { double number; int64_t bits; } both = {(double)a};
  return (long double)both.bits;
}
static inline long double ws_as_f32(long double a) {
  union { float number; int32_t bits; } both = {(float)a};
  return both.bits;
}

// The arrays of a call.

// With no strides it is dense and row-major.
static inline ws_view ws_array(ws_call *c, uintptr_t address, int item, int rank, const int64_t *sizes, const int64_t *strides) {
  ws_view x = {address, item, rank, {0}, {0}, sizes, rank, 0};
  long double step = 1, reach = 0;
  for (int axis = rank - 1; axis >= 0; step *= sizes[axis--]) {
    x.sizes[axis] = sizes[axis];
    x.strides[axis] = strides ? strides[axis] : step >= 0 && step < 0x1p60L ? (int64_t)step : 0;
    reach += (long double)sizes[axis] * x.strides[axis];
    if (sizes[axis] < 0 || x.strides[axis] < 0) ws_fail(c, WAVESMITH_BAD_SIZE);
  }
  if (fmaxl(step, reach) >= 0x1p56L) ws_fail(c, WAVESMITH_TOO_LARGE);
  if (address % (unsigned)item) ws_fail(c, WAVESMITH_MISALIGNED);
  return x;
}

static inline ws_view ws_flattened(ws_view x) {
  x.sizes[0] = ws_count(&x);
  x.rank = x.strides[0] = 1;
  return x;
}

// An array of one value a row keeps the width as its extent.
static inline ws_view ws_rows(ws_view x, int is_column) {
  if (is_column) x.sizes[x.rank - 1] = 1;
  if (x.sizes[x.rank - 2] == 1) x.strides[x.rank - 2] = 0;
  return x;
}

// As [batches, rows, columns], where a factor has K last.
static inline ws_view ws_matrix(ws_call *c, ws_view given, int is_transposed) {
  ws_view x = given;
  for (int axis = 0; axis < 3; axis++) {
    const int from = is_transposed && axis ? 3 - axis : axis;
    x.sizes[axis] = given.sizes[from];
    x.strides[axis] = x.sizes[axis] > 1 ? given.strides[from] : 0;
    if (x.sizes[axis] > (axis ? 0x7FFFF000 : 0xFFC0)) ws_fail(c, WAVESMITH_TOO_LARGE);
  }
  return x;
}

static inline void ws_check_apart(ws_call *c, const ws_view *x, const ws_view *y, int may_coincide) {
  const uintptr_t x_length = (uintptr_t)(ws_reach(x) * x->item), y_length = (uintptr_t)(ws_reach(y) * y->item);
  const int coincide = x->address == y->address && x->item == y->item && x_length == y_length;
  if (x_length && y_length && x->address < y->address + y_length && y->address < x->address + x_length)
    if (!(may_coincide && coincide)) ws_fail(c, WAVESMITH_OVERLAP);
}

// The views keep what lies before `at` along an axis, and `rest` gets the remainder.
static inline void ws_split(ws_view *v, ws_view *rest, int count, int64_t axis, int64_t at) {
  for (int i = 0; i < count; i++) {
    rest[i] = v[i];
    rest[i].address += (uintptr_t)(at * v[i].strides[axis] * v[i].item);
    rest[i].sizes[axis] -= at;
    v[i].sizes[axis] = at;
  }
}

// An allocation that is exactly one of the results can be the caller's memory.
static inline uintptr_t ws_take_for(ws_call *c, int64_t length, const ws_view *result) {
  const int fits = length == ws_count(result) * result->item && !ws_misalignment(result);
  return fits ? result->address : ws_take(c, length);
}

static inline void ws_deliver(ws_call *c, const ws_view *result, uintptr_t address, const int64_t *shape) {
  if (memcmp(shape, result->sizes, (size_t)result->rank * sizeof *shape)) ws_fail(c, WAVESMITH_BAD_SIZE);
  ws_copy(c, result->address, address, ws_count(result) * result->item);
}

// A call takes the cheapest variant of the first group that has one for it.
typedef struct { int64_t variant, group, cost; } ws_choice;
static inline void ws_offer(ws_choice *best, ws_choice offer) {
  if (!best->variant || offer.cost < best->cost) *best = offer;
}
