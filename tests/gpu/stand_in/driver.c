// The part of the CUDA driver that kvikio and casstore call, except for the waits in `waits.c`.
// Every pointer counts as device memory.
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// The tests set and read these.
long copies_started, copies_running, copy_delay_us, copy_to_fail, copy_to_damage;
long pinned_bytes;
long contexts;          // a bit for each GPU that has one
long training, stalls;  // whether the default stream is kept busy, and the copies that wait for it
long capturing, captures_broken;  // whether a graph is captured in global mode, and calls that break it

static __thread int capture_mode;

// Called by all that allocates, frees or waits. Returns CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED or 0.
int unsafe_call(void) {
    if (!capturing || capture_mode) return 0;
    __sync_add_and_fetch(&captures_broken, 1);
    return 900;
}

enum { BLOCKING = 1, NON_BLOCKING };  // the only two streams

static int copy(char *to, const char *from, size_t size, long stream) {
    if (training && stream != NON_BLOCKING) __sync_add_and_fetch(&stalls, 1);
    long number = __sync_add_and_fetch(&copies_started, 1);
    __sync_add_and_fetch(&copies_running, 1);
    if (copy_delay_us) usleep(copy_delay_us);
    memcpy(to, from, size);
    if (number == copy_to_damage) to[size / 2] ^= 1;
    __sync_sub_and_fetch(&copies_running, 1);
    return number == copy_to_fail ? 999 : 0;
}

// kvikio looks for the newest form of each name.
#define CALL(name, parameters, body)              \
    int name parameters { body; return 0; }       \
    int name##_v2 parameters { body; return 0; }  \
    int name##_v3 parameters { body; return 0; }  \
    int name##_v4 parameters { body; return 0; }
#define NOTHING(name) CALL(name, (void), )
#define HANDLE(name) CALL(name, (void **out), *out = (void *)1)
#define COPY(name) \
    CALL(name, (char *to, char *from, size_t size, long on), return copy(to, from, size, on))
#define TEXT(name) CALL(name, (int code, const char **out), *out = "stand-in failure")

COPY(cuMemcpyAsync) COPY(cuMemcpyHtoDAsync) COPY(cuMemcpyDtoHAsync)
HANDLE(cuCtxGetCurrent) HANDLE(cuEventCreate)
TEXT(cuGetErrorName) TEXT(cuGetErrorString)
CALL(cuStreamCreate, (long *out, unsigned flags), *out = flags & 1 ? NON_BLOCKING : BLOCKING)
CALL(cuThreadExchangeStreamCaptureMode, (int *mode),
     int before = capture_mode; capture_mode = *mode; *mode = before)
CALL(cuDriverGetVersion, (int *out), *out = 12000)
CALL(cuCtxGetDevice, (int *out), *out = 0)
CALL(cuDeviceGet, (int *out, int gpu), *out = gpu)
CALL(cuDevicePrimaryCtxRetain, (long *out, int gpu),
     __sync_fetch_and_or(&contexts, 1 << gpu); *out = gpu + 1)
CALL(cuDeviceGetCount, (int *out), *out = 1)
CALL(cuMemHostAlloc, (void **out, size_t size),
     __sync_add_and_fetch(&pinned_bytes, size); *out = aligned_alloc(4096, size))
CALL(cuMemHostRegister, (void *memory, size_t size), __sync_add_and_fetch(&pinned_bytes, size))
CALL(cuMemFreeHost, (void *memory), free(memory))
CALL(cuMemGetAddressRange, (char **base, size_t *size, char *at), *base = at; *size = 1UL << 40)
CALL(cuPointerGetAttributes, (unsigned count, int *which, void **out), *(int *)out[0] = 2)
CALL(cuPointerGetAttribute, (void *out, int which),
     if (which == 1) *(void **)out = (void *)1; else *(int *)out = 0)
NOTHING(cuInit) NOTHING(cuCtxCreate) NOTHING(cuCtxDestroy) NOTHING(cuCtxPopCurrent)
NOTHING(cuCtxPushCurrent) NOTHING(cuDeviceGetAttribute) NOTHING(cuDevicePrimaryCtxRelease)
NOTHING(cuEventDestroy) NOTHING(cuEventQuery) NOTHING(cuEventRecord) NOTHING(cuEventSynchronize)
NOTHING(cuLaunchHostFunc) NOTHING(cuMemHostUnregister)
NOTHING(cuStreamDestroy)
