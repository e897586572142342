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
hipError_t (*load)(hipModule_t *, const void *) = NAME_LOAD;
hipError_t (*function)(hipFunction_t *, hipModule_t, const char *) = NAME_FUNCTION;
hipError_t (*allocate)(void **, size_t, hipStream_t) = NAME_ALLOCATE;
hipError_t (*release)(void *, hipStream_t) = NAME_FREE;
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
