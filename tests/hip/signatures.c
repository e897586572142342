// Each HIP function as wavesmith calls it. This compiles only if HIP's own header agrees.
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <stddef.h>

const char *(*error_name)(hipError_t) = hipGetErrorName;
hipError_t (*device_count)(int *) = hipGetDeviceCount;
hipError_t (*version)(int *) = hipRuntimeGetVersion;
hipError_t (*get_device)(int *) = hipGetDevice;
hipError_t (*set_device)(int) = hipSetDevice;
hipError_t (*properties)(hipDeviceProp_tR0600 *, int) = hipGetDevicePropertiesR0600;
hipError_t (*attribute)(int *, hipDeviceAttribute_t, int) = hipDeviceGetAttribute;
hipError_t (*load)(hipModule_t *, const void *) = NAME_LOAD;
hipError_t (*function)(hipFunction_t *, hipModule_t, const char *) = NAME_FUNCTION;
hipError_t (*allocate)(void **, size_t) = hipMalloc;
hipError_t (*release)(void *) = hipFree;
hipError_t (*allocate_in_graph)(void **, size_t, hipStream_t) = hipMallocAsync;
hipError_t (*release_in_graph)(void *, hipStream_t) = hipFreeAsync;
hipError_t (*is_capturing)(hipStream_t, hipStreamCaptureStatus *) = hipStreamIsCapturing;
hipError_t (*exchange_mode)(hipStreamCaptureMode *) = hipThreadExchangeStreamCaptureMode;
hipError_t (*follow)(hipStream_t, hipEvent_t, unsigned) = hipStreamWaitEvent;
hipError_t (*destroy_event)(hipEvent_t) = hipEventDestroy;
hipError_t (*clear_error)(void) = hipGetLastError;
hipError_t (*wait_for)(hipStream_t) = NAME_WAIT;
hipError_t (*copy)(void *, const void *, size_t, hipMemcpyKind, hipStream_t) = hipMemcpyAsync;
hipError_t (*launch)(hipFunction_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, hipStream_t,
                     void **, void **) = hipModuleLaunchKernel;
hipError_t (*create_event)(hipEvent_t *, unsigned) = hipEventCreateWithFlags;
hipError_t (*record_event)(hipEvent_t, hipStream_t) = hipEventRecord;
hipError_t (*wait_for_event)(hipEvent_t) = hipEventSynchronize;
hipError_t (*elapsed)(float *, hipEvent_t, hipEvent_t) = hipEventElapsedTime;

_Static_assert(sizeof(hipDeviceProp_tR0600) == PROPERTIES_SIZE, "the size of the properties");
_Static_assert(offsetof(hipDeviceProp_tR0600, name) == 0, "where the product's name is");
_Static_assert(offsetof(hipDeviceProp_tR0600, gcnArchName) == ARCH_NAME_OFFSET, "where the gfx name is");
_Static_assert(hipErrorNoDevice == NO_DEVICE && hipMemcpyDefault == COPY_BY_ADDRESS, "two enumerators");
_Static_assert(hipEventDisableTiming == NO_TIMING && hipStreamCaptureModeRelaxed == RELAXED, "two more");
_Static_assert(hipStreamCaptureStatusNone == 0 && sizeof(hipStreamCaptureStatus) == sizeof(int), "a capture's status");
_Static_assert(hipDeviceAttributeMemoryPoolsSupported == 88, "the attribute that the stand-in gives IREE");
_Static_assert(hipDeviceAttributeMultiprocessorCount == 63, "the attribute that counts CUs");
