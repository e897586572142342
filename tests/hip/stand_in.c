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
#include <unistd.h>

enum { OK = 0, INVALID = 1, NO_MEMORY = 2, NO_DEVICE = 100, LAUNCH_FAILED = 719, UNSUPPORTED = 801, ISOLATED = 905 };
enum { CAPACITY = 4096, STREAMS = 256, RELAXED = 2 };

// `follows` holds, for each stream, the time up to which this one is known to run after it.
typedef struct { int device, is_capturing, number, follows[STREAMS]; } Stream;
typedef struct { int launches, time; Stream *stream; } Event;
typedef struct { int stream, time; } Use;
typedef struct { const char *image; char start[64]; int device; } Module;
typedef struct { Module *module; char name[256]; } Function;
typedef struct { void *address; size_t size; } Block;
typedef int (*OnLaunch)(const char *image, const char *name, const unsigned *sizes, Stream *, void **parameters);

char stand_in_breach[256];
OnLaunch stand_in_on_launch;
Block stand_in_blocks[CAPACITY];
int stand_in_device_count = 3, stand_in_waits, stand_in_checks_order, stand_in_last_error;
int stand_in_most_bytes;  // in all blocks together, if not 0

static const char *chips[] = {"gfx942:sramecc+:xnack-", "gfx1201", "gfx803"};
static const char *products[] = {"AMD Instinct MI300X", "AMD Radeon RX 9070 XT", "Radeon RX 580"};
static __thread int current, pushed[16], depth, capture_mode;
static int captures, launches, process, now, streams, finished[STREAMS];
static Stream default_stream;
static Use uses[CAPACITY];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int breach(const char *rule) {
  snprintf(stand_in_breach, sizeof stand_in_breach, "%s", rule);
  return INVALID;
}
#define REQUIRE(condition, rule) if (!(condition)) return breach(rule)
#define RUINS_A_CAPTURE(name) REQUIRE(!captures || capture_mode == RELAXED, name " during a capture")
#define OWN(stream) ((stream) ? (stream) : &default_stream)
#define TICK __atomic_add_fetch(&now, 1, __ATOMIC_SEQ_CST)

__attribute__((constructor)) static void note_process(void) { process = getpid(); }

// Everything here runs at once, so a missing order between streams has to be looked for.
int stand_in_use(const char *address, Stream *given) {
  Stream *stream = OWN(given);
  for (int i = 0; stand_in_checks_order && i < CAPACITY; i++) {
    char *start = stand_in_blocks[i].address;
    if (!start || address < start || address >= start + stand_in_blocks[i].size) continue;
    Use last = uses[i];
    uses[i] = (Use){stream->number, TICK};
    REQUIRE(last.stream == stream->number || last.time <= stream->follows[last.stream] ||
            last.time <= finished[last.stream], "two streams use one block with no order between them");
  }
  return OK;
}

const char *hipGetErrorName(int status) { return status == LAUNCH_FAILED ? "hipErrorLaunchFailure" : "hipErrorInvalidValue"; }
const char *hipGetErrorString(int status) { return hipGetErrorName(status); }
int hipRuntimeGetVersion(int *version) { *version = 60342131; return OK; }
int hipGetDeviceCount(int *count) { return (*count = stand_in_device_count) ? OK : NO_DEVICE; }
int hipGetDevice(int *device) { if (getpid() != process) abort(); *device = current; return OK; }  // or it would hang
int hipGetLastError(void) { int status = stand_in_last_error; stand_in_last_error = OK; return status; }
int hipSetDevice(int device) { REQUIRE(device < stand_in_device_count, "no such device"); current = device; return OK; }
int hipGetDeviceProperties(char *properties, int device) { return breach("the unsuffixed call fills ROCm 5's layout"); }
int hipGetDevicePropertiesR0600(char *properties, int device) {
  memset(properties, 0, 1472);
  strcpy(properties, products[device]);
  strcpy(properties + 1160, chips[device]);
  return OK;
}

static int allocate(void **address, size_t size) {
  size_t total = size;
  for (Block *block = stand_in_blocks; block < stand_in_blocks + CAPACITY; block++) total += block->size;
  if (stand_in_most_bytes && total > stand_in_most_bytes) return stand_in_last_error = NO_MEMORY;
  pthread_mutex_lock(&lock);
  Block *block = stand_in_blocks;
  while (block->address) block++;
  uses[block - stand_in_blocks] = (Use){0};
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
int hipFree(void *address) { RUINS_A_CAPTURE("hipFree"); stand_in_waits++; return release(address); }
int hipHostFree(void *address) { return hipFree(address); }
#define IN_A_CAPTURE(name) REQUIRE(OWN(stream)->is_capturing, name " outside a capture, which loses stores on Radeons")
int hipMallocAsync(void **address, size_t size, Stream *stream) { IN_A_CAPTURE("hipMallocAsync"); return allocate(address, size); }
int hipFreeAsync(void *address, Stream *stream) { IN_A_CAPTURE("hipFreeAsync"); return release(address); }
int hipMemPoolCreate(void) { return breach("a pool for hipMallocAsync, which loses stores on Radeons"); }
int hipMemcpy(void *to, const void *from, size_t size) { RUINS_A_CAPTURE("hipMemcpy"); memmove(to, from, size); return OK; }
int hipMemcpyAsync(void *to, const void *from, size_t size, int kind, Stream *stream) {
  memmove(to, from, size);
  return stand_in_use(to, stream);
}
int hipMemcpyHtoDAsync(void *to, const void *from, size_t size) { memmove(to, from, size); return OK; }
int hipMemsetD8Async(void) { return breach("a memset, which ROCm 7.0 loses from a captured graph"); }
int hipMemsetD16Async(void) { return hipMemsetD8Async(); }
int hipMemsetD32Async(void) { return hipMemsetD8Async(); }

int hipStreamCreateWithFlags(Stream **stream, unsigned flags) {
  REQUIRE(streams + 1 < STREAMS, "too many streams");
  *(*stream = malloc(sizeof(Stream))) = (Stream){.device = current, .number = ++streams};
  return OK;
}
int hipStreamSynchronize(Stream *stream) {
  REQUIRE(!(stream && stream->is_capturing), "waiting for a stream during its capture");
  stand_in_waits++;
  finished[OWN(stream)->number] = TICK;
  return OK;
}
int hipStreamIsCapturing(Stream *stream, int *status) { *status = OWN(stream)->is_capturing; return OK; }
int hipThreadExchangeStreamCaptureMode(int *mode) { int before = capture_mode; capture_mode = *mode; *mode = before; return OK; }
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
int hipEventCreateWithFlags(Event **event, unsigned flags) { *event = calloc(1, sizeof(Event)); return OK; }
int hipEventRecord(Event *event, Stream *stream) { *event = (Event){launches, TICK, stream}; return OK; }
int hipEventElapsedTime(float *milliseconds, Event *start, Event *end) {
  *milliseconds = end->launches > start->launches ? end->launches - start->launches : 50;
  return OK;
}
int hipEventSynchronize(Event *event) { stand_in_waits++; return OK; }
int hipStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
  if (OWN(event->stream)->is_capturing) return stand_in_last_error = ISOLATED;
  int *follows = &OWN(stream)->follows[OWN(event->stream)->number];
  if (*follows < event->time) *follows = event->time;
  return OK;
}

// The rest is only for IREE's driver. A context is its device's number plus one.
int hipDeviceGet(int *device, int number) { *device = number; return OK; }
int hipDeviceGetName(char *name, int size, int device) { snprintf(name, size, "%s", products[device]); return OK; }
int hipDeviceGetUuid(char *uuid, int device) { memset(uuid, device, 16); return OK; }
int hipDeviceGetAttribute(int *value, int key, int device) {
  if (key == 63) return *value = device ? 32 : 228, OK;  // an MI300A's CUs, and a Radeon's pairs of them
  // Managed access and memory pools; the block; LDS.
  *value = key == 9 || key == 88 ? 1 : key >= 26 && key <= 28 ? 1024 : key == 74 ? 65536 : 0;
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
SUCCEEDS(hipStreamDestroy) SUCCEEDS(hipHostRegister) SUCCEEDS(hipHostUnregister) SUCCEEDS(hipMemPrefetchAsync)
#define UNUSED(name) int name(void) { return UNSUPPORTED; }
UNUSED(hipDeviceEnablePeerAccess) UNUSED(hipEventCreate)
UNUSED(hipFuncSetAttribute) UNUSED(hipGraphAddEmptyNode) UNUSED(hipGraphAddEventRecordNode) UNUSED(hipGraphCreate)
UNUSED(hipGraphAddKernelNode) UNUSED(hipGraphAddMemsetNode) UNUSED(hipGraphDestroy) UNUSED(hipGraphExecDestroy)
UNUSED(hipGraphInstantiate) UNUSED(hipGraphLaunch) UNUSED(hipLaunchHostFunc) UNUSED(hipLaunchKernel) UNUSED(hipMemset)
UNUSED(hipMallocFromPoolAsync) UNUSED(hipMemPoolDestroy) UNUSED(hipMemPoolGetAttribute)
UNUSED(hipMemPoolSetAttribute) UNUSED(hipMemPoolTrimTo) UNUSED(hipMemsetAsync) UNUSED(hipModuleGetGlobal)
