// A stand-in for libamdhip64. Host memory is device memory, and each launch goes to a callback.
// It enforces the rules of the real library. A breach is an error, and is also kept in stand_in_breach,
// because the real library would abort on some of them, or go wrong in silence.
//
// It is C because IREE waits for its own threads while holding Python's lock, so those threads may enter
// Python only to launch.
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID = 1, NO_DEVICE = 100, LAUNCH_FAILED = 719, UNSUPPORTED = 801, CAPACITY = 4096 };

typedef struct { int device, is_capturing; } Stream;
typedef struct { const char *image; char start[64]; int device; } Module;
typedef struct { Module *module; char name[256]; } Function;
typedef struct { void *address; size_t size; } Block;
typedef int (*OnLaunch)(const char *image, const char *name, const unsigned *sizes, Stream *, void **parameters);

char stand_in_breach[256];
OnLaunch stand_in_on_launch;
Block stand_in_blocks[CAPACITY];
int stand_in_device_count = 3, stand_in_waits;

static const char *chips[] = {"gfx942:sramecc+:xnack-", "gfx1201", "gfx803"};
static const char *products[] = {"AMD Instinct MI300X", "AMD Radeon RX 9070 XT", "Radeon RX 580"};
static __thread int current, pushed[16], depth;
static int captures, launches;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int breach(const char *rule) {
  snprintf(stand_in_breach, sizeof stand_in_breach, "%s", rule);
  return INVALID;
}
#define REQUIRE(condition, rule) if (!(condition)) return breach(rule)
#define RUINS_A_CAPTURE(name) REQUIRE(!captures, name " during a capture")

const char *hipGetErrorName(int status) { return status == LAUNCH_FAILED ? "hipErrorLaunchFailure" : "hipErrorInvalidValue"; }
const char *hipGetErrorString(int status) { return hipGetErrorName(status); }
int hipRuntimeGetVersion(int *version) { *version = 60342131; return OK; }
int hipGetDeviceCount(int *count) { return (*count = stand_in_device_count) ? OK : NO_DEVICE; }
int hipGetDevice(int *device) { *device = current; return OK; }
int hipSetDevice(int device) { REQUIRE(device < stand_in_device_count, "no such device"); current = device; return OK; }
int hipGetDeviceProperties(char *properties, int device) { return breach("the unsuffixed call fills ROCm 5's layout"); }
int hipGetDevicePropertiesR0600(char *properties, int device) {
  memset(properties, 0, 1472);
  strcpy(properties, products[device]);
  strcpy(properties + 1160, chips[device]);
  return OK;
}

static int allocate(void **address, size_t size) {
  pthread_mutex_lock(&lock);
  Block *block = stand_in_blocks;
  while (block->address) block++;
  *block = (Block){*address = memset(aligned_alloc(256, size / 256 * 256 + 256), 0xCD, size), size};
  pthread_mutex_unlock(&lock);
  return OK;
}
static int release(void *address) {
  for (Block *block = stand_in_blocks; address && block < stand_in_blocks + CAPACITY; block++)
    if (block->address == address) *block = (Block){0};  // not freed: a captured graph may still use it
  return OK;
}
int hipMalloc(void **address, size_t size) { RUINS_A_CAPTURE("hipMalloc"); return allocate(address, size); }
int hipHostMalloc(void **address, size_t size) { return hipMalloc(address, size); }
int hipMallocManaged(void **address, size_t size) { return hipMalloc(address, size); }
int hipFree(void *address) { RUINS_A_CAPTURE("hipFree"); return release(address); }
int hipHostFree(void *address) { return hipFree(address); }
int hipMallocAsync(void **address, size_t size, Stream *stream) { return allocate(address, size); }
int hipFreeAsync(void *address, Stream *stream) { return release(address); }
int hipMemcpy(void *to, const void *from, size_t size) { RUINS_A_CAPTURE("hipMemcpy"); memmove(to, from, size); return OK; }
int hipMemcpyAsync(void *to, const void *from, size_t size, int kind, Stream *stream) { memmove(to, from, size); return OK; }
int hipMemcpyHtoDAsync(void *to, const void *from, size_t size) { memmove(to, from, size); return OK; }
int hipMemsetD8Async(void) { return breach("a memset, which ROCm 7.0 loses from a captured graph"); }
int hipMemsetD16Async(void) { return hipMemsetD8Async(); }
int hipMemsetD32Async(void) { return hipMemsetD8Async(); }

int hipStreamCreateWithFlags(Stream **stream, unsigned flags) {
  (*stream = calloc(1, sizeof(Stream)))->device = current;
  return OK;
}
int hipStreamSynchronize(Stream *stream) {
  REQUIRE(!(stream && stream->is_capturing), "waiting for a stream during its capture");
  stand_in_waits++;
  return OK;
}
int hipStreamBeginCapture(Stream *stream) { stream->is_capturing = 1; captures++; return OK; }
int hipStreamEndCapture(Stream *stream) { stream->is_capturing = 0; captures--; return OK; }

int hipModuleLoadData(Module **module, const char *image) {
  REQUIRE(!memcmp(image, "\177ELF", 4), "the image is not a bare ELF");
  *(*module = malloc(sizeof(Module))) = (Module){.image = image, .device = current};
  memcpy((*module)->start, image, 64);
  return OK;
}
int hipModuleLoadDataEx(Module **module, const char *image) { return hipModuleLoadData(module, image); }
int hipModuleUnload(Module *module) { RUINS_A_CAPTURE("hipModuleUnload"); return OK; }
int hipModuleGetFunction(Function **function, Module *module, const char *name) {
  REQUIRE(module->device == current, "hipModuleGetFunction under another device aborts");
  (*function = malloc(sizeof(Function)))->module = module;
  snprintf((*function)->name, sizeof (*function)->name, "%s", name);
  return OK;
}
int hipModuleLaunchKernel(Function *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                          unsigned bz, unsigned shared, Stream *stream, void **parameters, void **extra) {
  Module *module = function->module;
  REQUIRE(gx && gy && gz, "an empty grid");
  REQUIRE(!((uint64_t)gx * bx >> 32) && gy < 65536 && gz < 65536, "the grid is too large");
  REQUIRE(!(parameters && extra), "both kernelParams and extra");
  REQUIRE(module->device == current, "a launch under another device");
  REQUIRE(!stream || stream->device == current, "a stream whose device is not current");
  REQUIRE(!memcmp(module->image, module->start, 64), "the image was freed while its module was in use");
  unsigned sizes[] = {gx, gy, gz, bx, by, bz, shared};
  launches++;
  return stand_in_on_launch(module->image, function->name, sizes, stream, parameters) ? LAUNCH_FAILED : OK;
}

// An event keeps the number of launches so far. Each takes a millisecond, and a stretch with none takes 50.
int hipEventCreateWithFlags(int **event, unsigned flags) { *event = calloc(1, sizeof(int)); return OK; }
int hipEventRecord(int *event, Stream *stream) { *event = launches; return OK; }
int hipEventElapsedTime(float *milliseconds, int *start, int *end) {
  *milliseconds = *end > *start ? *end - *start : 50;
  return OK;
}

// The rest is only for IREE's driver. A context is its device's number plus one.
int hipDeviceGet(int *device, int number) { *device = number; return OK; }
int hipDeviceGetName(char *name, int size, int device) { snprintf(name, size, "%s", products[device]); return OK; }
int hipDeviceGetUuid(char *uuid, int device) { memset(uuid, device, 16); return OK; }
int hipDeviceGetAttribute(int *value, int key) {
  *value = key == 9 ? 1 : key >= 26 && key <= 28 ? 1024 : key == 74 ? 65536 : 0;  // managed access, block, LDS
  return OK;
}
int hipDeviceCanAccessPeer(int *can) { *can = 0; return OK; }
int hipDevicePrimaryCtxRetain(intptr_t *context, int device) { *context = device + 1; return OK; }
int hipCtxGetCurrent(intptr_t *context) { *context = current + 1; return OK; }
int hipCtxSetCurrent(intptr_t context) { current = context ? context - 1 : 0; return OK; }
int hipCtxPushCurrent(intptr_t context) { pushed[depth++] = current; return hipCtxSetCurrent(context); }
int hipCtxPopCurrent(void) { current = depth ? pushed[--depth] : current; return OK; }
int hipHostGetDevicePointer(void **device, void *host) { *device = host; return OK; }
int hipFuncGetAttribute(int *value) { *value = 0; return OK; }
#define SUCCEEDS(name) int name(void) { return OK; }
SUCCEEDS(hipInit) SUCCEEDS(hipDevicePrimaryCtxRelease) SUCCEEDS(hipEventDestroy) SUCCEEDS(hipEventQuery)
SUCCEEDS(hipEventSynchronize) SUCCEEDS(hipStreamDestroy) SUCCEEDS(hipStreamWaitEvent)
SUCCEEDS(hipHostRegister) SUCCEEDS(hipHostUnregister) SUCCEEDS(hipMemPrefetchAsync) SUCCEEDS(hipGetLastError)
#define UNUSED(name) int name(void) { return UNSUPPORTED; }
UNUSED(hipDeviceEnablePeerAccess) UNUSED(hipEventCreate)
UNUSED(hipFuncSetAttribute) UNUSED(hipGraphAddEmptyNode) UNUSED(hipGraphAddEventRecordNode) UNUSED(hipGraphCreate)
UNUSED(hipGraphAddKernelNode) UNUSED(hipGraphAddMemsetNode) UNUSED(hipGraphDestroy) UNUSED(hipGraphExecDestroy)
UNUSED(hipGraphInstantiate) UNUSED(hipGraphLaunch) UNUSED(hipLaunchHostFunc) UNUSED(hipLaunchKernel) UNUSED(hipMemset)
UNUSED(hipMallocFromPoolAsync) UNUSED(hipMemPoolCreate) UNUSED(hipMemPoolDestroy) UNUSED(hipMemPoolGetAttribute)
UNUSED(hipMemPoolSetAttribute) UNUSED(hipMemPoolTrimTo) UNUSED(hipMemsetAsync) UNUSED(hipModuleGetGlobal)
