// Five kernels of samples/kernels.toml, launched from C. Each result is checked.
//
//   wavesmith compile samples/kernels.toml -t gfx942 -o kernels.wsb
//   wavesmith export kernels.wsb saxpy keep_above quantize_nf4 linear_gelu my_op -o exported
//   cc -std=c99 -I exported samples/launch_from_c.c exported/*.gfx942.c -L /opt/rocm/lib -lamdhip64 -lm -pthread
//
// For the target cuda, take exported/*.cuda.c, and link with -DWITH_CUDA -lcuda -lm -pthread.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "keep_above.h"
#include "linear_gelu.h"
#include "my_op.h"
#include "quantize_nf4.h"
#include "saxpy.h"

#define CHECK(call) \
  do { \
    const int status = (call); \
    if (status) printf("line %d failed with %d\n", __LINE__, status), exit(1); \
  } while (0)

// A real program would take these from its SDK's header.
#ifdef WITH_CUDA
int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
int cuMemAlloc_v2(void **, size_t), cuMemcpy(void *, const void *, size_t);
#define allocate cuMemAlloc_v2
#define copy cuMemcpy
#else
int hipMalloc(void **, size_t), hipMemcpy(void *, const void *, size_t, int kind);
#define allocate hipMalloc
#define copy(to, from, bytes) hipMemcpy(to, from, bytes, 4)
#endif

enum { ROWS = 5, COLUMNS = 768, COUNT = ROWS * COLUMNS, OUTPUTS = 40 };
static void *const stream = NULL;  // the default one, for which `copy` waits
static float x[COUNT], found[COUNT];
static int wrong;

static void *on_device(const void *values, size_t bytes) {
  void *memory = NULL;
  if (bytes) CHECK(allocate(&memory, bytes));
  if (values) CHECK(copy(memory, values, bytes));
  return memory;
}

static uint16_t to_bf16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return (uint16_t)(bits >> 16);
}

static void report(const char *name, int differences) {
  printf("%-13s %s\n", name, differences ? "WRONG" : "ok");
  wrong += differences;
}

static void elementwise(const void *input) {
  void *out = on_device(NULL, sizeof x);
  int differences = 0;
  CHECK(wavesmith_saxpy(stream, 2.0, input, input, out, COUNT, NULL, 0));
  CHECK(copy(found, out, sizeof x));
  for (int i = 0; i < COUNT; i++) differences += found[i] != 3 * x[i];
  report("saxpy", differences);
}

static void selection(const void *input) {
  int64_t count, expected = 0;
  void *out = on_device(NULL, sizeof x), *counter = on_device(NULL, sizeof count);
  size_t bytes;
  int differences = 0;
  CHECK(wavesmith_keep_above_scratch_bytes(input, 1.0, out, counter, COUNT, COUNT, &bytes));
  CHECK(wavesmith_keep_above(stream, input, 1.0, out, counter, COUNT, COUNT, on_device(NULL, bytes), bytes));
  CHECK(copy(&count, counter, sizeof count));
  CHECK(copy(found, out, sizeof x));
  for (int i = 0; i < COUNT; i++)
    if (x[i] > 1) differences += found[expected++] != x[i];
  report("keep_above", differences + (count != expected));
}

// NF4's first, middle and last codes stand for -1, 0 and 1 times a block's largest magnitude.
static void quantization(void) {
  static uint16_t values[COUNT];
  static uint8_t codes[COUNT / 2];
  void *data = on_device(NULL, sizeof codes), *scales = on_device(NULL, COUNT / 64 * sizeof(float));
  const int expected[] = {0, 7, 15};
  int differences = 0;
  for (int i = 0; i < COUNT; i++) values[i] = to_bf16((float)((i % 3 - 1) * (i / 64 + 1)));
  CHECK(wavesmith_quantize_nf4(stream, on_device(values, sizeof values), data, scales, COUNT, NULL, 0));
  CHECK(copy(codes, data, sizeof codes));
  CHECK(copy(found, scales, COUNT / 64 * sizeof(float)));
  for (int i = 0; i < COUNT; i++)
    differences += (codes[i / 2] >> (i % 2 ? 0 : 4) & 15) != expected[i % 3] || found[i / 64] != i / 64 + 1;
  report("quantize_nf4", differences);
}

// Each output picks one column. Past 8, GELU leaves a bf16 as it is.
static void product(void) {
  static uint16_t rows[COUNT], weights[OUTPUTS * COLUMNS], bias[OUTPUTS], result[ROWS * OUTPUTS];
  size_t bytes;
  int differences = 0;
  for (int i = 0; i < COUNT; i++) rows[i] = to_bf16(x[i]);
  for (int n = 0; n < OUTPUTS; n++) weights[n * COLUMNS + 19 * n] = to_bf16(2), bias[n] = to_bf16(20);
  void *a = on_device(rows, sizeof rows), *w = on_device(weights, sizeof weights), *b = on_device(bias, sizeof bias);
  void *out = on_device(NULL, sizeof result);
  CHECK(wavesmith_linear_gelu_scratch_bytes(a, NULL, w, NULL, b, out, 1, ROWS, COLUMNS, OUTPUTS, &bytes));
  CHECK(wavesmith_linear_gelu(stream, a, NULL, w, NULL, b, out, 1, ROWS, COLUMNS, OUTPUTS, on_device(NULL, bytes), bytes));
  CHECK(copy(result, out, sizeof result));
  for (int i = 0; i < ROWS * OUTPUTS; i++)
    differences += result[i] != to_bf16(2 * x[i / OUTPUTS * COLUMNS + 19 * (i % OUTPUTS)] + 20);
  report("linear_gelu", differences);
}

static void program(const void *input) {
  static float zeros[COUNT], sums[ROWS];
  void *y = on_device(zeros, sizeof x), *squares = on_device(NULL, sizeof x), *totals = on_device(NULL, sizeof sums);
  size_t bytes;
  int differences = 0;
  CHECK(wavesmith_my_op_scratch_bytes(input, y, squares, totals, ROWS, COLUMNS, NULL, &bytes));
  CHECK(wavesmith_my_op(stream, input, y, squares, totals, ROWS, COLUMNS, NULL, on_device(NULL, bytes), bytes));
  CHECK(copy(found, squares, sizeof x));
  CHECK(copy(sums, totals, sizeof sums));
  for (int i = 0; i < COUNT; i++) differences += found[i] != x[i] * x[i], sums[i / COLUMNS] -= x[i];
  for (int row = 0; row < ROWS; row++) differences += sums[row] != 0;
  report("my_op", differences);
}

int main(void) {
#ifdef WITH_CUDA
  void *context;
  CHECK(cuInit(0));
  CHECK(cuDevicePrimaryCtxRetain(&context, 0));
  CHECK(cuCtxSetCurrent(context));
#endif
  for (int i = 0; i < COUNT; i++) x[i] = (float)(i * 7 % 11 - 5);
  const void *input = on_device(x, sizeof x);
  elementwise(input);
  selection(input);
  quantization();
  product();
  program(input);
  return wrong != 0;
}
