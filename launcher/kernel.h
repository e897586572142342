// The kernel ${name}. Written by `wavesmith export`; link one of its sources, which each serve one target.
#ifndef WAVESMITH_KERNEL_${name}
#define WAVESMITH_KERNEL_${name}
#include <stddef.h>
#include <stdint.h>

#ifndef WAVESMITH_ERRORS
#define WAVESMITH_ERRORS
// Nothing was launched after any of these. A positive code is the driver's own, and 0 is success.
enum {
  WAVESMITH_NULL = -1,        // an array that has elements is null
  WAVESMITH_BAD_SIZE = -2,    // a size or a stride is negative, or the sizes do not go together
  WAVESMITH_TOO_LARGE = -3,   // for one call
  WAVESMITH_BAD_SCALAR = -4,  // an integer is outside what its place in the kernel takes
  WAVESMITH_MISALIGNED = -5,  // no variant takes these addresses; a multiple of 64 always does
  WAVESMITH_OVERLAP = -6,     // a result shares memory with another array
  WAVESMITH_SCRATCH = -7      // there is too little of it
};
#endif

#ifdef __cplusplus
extern "C" {
#endif

// Queues the kernel on a hipStream_t or CUstream of the current device, and does not wait. Any thread may call it.
// Arrays are dense and row-major, in the device's memory. Calls that run at once each need scratch of their own.
int wavesmith_${name}(
    void *stream,
//# for each in declared
    ${each.text},${"  // " ~ each.remark if each.remark else ""}
//# endfor
    void *scratch, size_t scratch_bytes);

// The scratch that the same call needs. A null array stands for any that starts at a multiple of 64 bytes.
int wavesmith_${name}_scratch_bytes(${declared | join(", ", "text")}, size_t *bytes);
//# if has_weights

// Fills `weights`, which has this many bytes on the device and may be null if that is 0. Calls read it.
size_t wavesmith_${name}_weights_bytes(void);
//# for each in named
// parameters[${loop.index0}] is ${each}, on the host or the device.
//# endfor
int wavesmith_${name}_set_up(void *stream, void *weights, const void *const *parameters);
//# endif

#ifdef __cplusplus
}
#endif
#endif
