// CUB's select, partition and unique behind C names, for the benchmark.
// With no scratch, each function only says how much it needs.
#include <cstdint>
#include <cub/device/device_partition.cuh>
#include <cub/device/device_select.cuh>

struct IsPositive {
  template <class T> __device__ bool operator()(const T &x) const { return x > 0; }
};

#define PARAMETERS(T) void *scratch, size_t *bytes, const T *x, T *out, int64_t *count, int n, cudaStream_t stream
#define EXPORT(NAME, T)                                                                         \
  extern "C" int select_##NAME(PARAMETERS(T)) {                                                 \
    return cub::DeviceSelect::If(scratch, *bytes, x, out, count, n, IsPositive{}, stream);      \
  }                                                                                             \
  extern "C" int partition_##NAME(PARAMETERS(T)) {                                              \
    return cub::DevicePartition::If(scratch, *bytes, x, out, count, n, IsPositive{}, stream);   \
  }                                                                                             \
  extern "C" int unique_##NAME(PARAMETERS(T)) {                                                 \
    return cub::DeviceSelect::Unique(scratch, *bytes, x, out, count, n, stream);                \
  }

EXPORT(i8, int8_t)
EXPORT(f32, float)
EXPORT(i64, int64_t)
