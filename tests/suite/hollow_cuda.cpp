// One library that answers as the CUDA driver, NVRTC and cuBLAS, and computes nothing. It lets the
// calls into cudarc run without a GPU, and aborts when one breaks a documented rule.
//
//   HOLLOW_FAIL, HOLLOW_STATUS  a function, and the status that it fails with
//   HOLLOW_VERSION              the CUDA release to claim, 13 by default
//   HOLLOW_ATTRIBUTE            the value of every attribute of the card, 8 by default
//   HOLLOW_REPORT               a file to which each process appends its counts at exit

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

enum Kind { Program, Stream, Event, Blas, Function, Pinned, Buffer, KINDS };
using Handle = uintptr_t;

static std::mutex lock;
// The size of each live object, by its handle or address.
static std::map<Handle, size_t> live[KINDS];
static Handle next_handle = 1 << 20;
static thread_local bool has_context;
static long compilations, launches, host_waits;

#define REQUIRE(rule) \
    if (!(rule)) fprintf(stderr, "%s needs %s\n", __func__, #rule), abort()

#define CALL(name, parameters, ...)                                                  \
    extern "C" int name parameters {                                                 \
        std::lock_guard guard(lock);                                                 \
        const char* failing = getenv("HOLLOW_FAIL");                                 \
        if (failing && !strcmp(failing, #name)) return atoi(getenv("HOLLOW_STATUS")); \
        __VA_ARGS__;                                                                 \
        return 0;                                                                    \
    }

#define IN_CONTEXT(name, parameters, ...) CALL(name, parameters, REQUIRE(has_context); __VA_ARGS__)

static int version() { return getenv("HOLLOW_VERSION") ? atoi(getenv("HOLLOW_VERSION")) : 13; }

static Handle create(Kind kind, size_t bytes = 1) {
    Handle handle = next_handle;
    next_handle += (bytes / 256 + 2) * 256;
    live[kind][handle] = bytes;
    return handle;
}

static bool holds(Kind kind, Handle first, size_t bytes = 1) {
    auto after = live[kind].upper_bound(first);
    return after != live[kind].begin() && first + bytes <= (--after)->first + after->second;
}

static struct Report {
    ~Report() {
        FILE* file = launches && getenv("HOLLOW_REPORT") ? fopen(getenv("HOLLOW_REPORT"), "a") : nullptr;
        if (!file) return;
        fprintf(file, "{\"compilations\": %ld, ", compilations);
        fprintf(file, "\"launches\": %ld, \"host_waits\": %ld, \"buffers\": %zu, \"events\": %zu, \"streams\": %zu}\n",
                launches, host_waits, live[Buffer].size(), live[Event].size(), live[Stream].size());
        fclose(file);
    }
} report;

CALL(nvrtcVersion, (int* major, int* minor), *major = version(), *minor = 0)
CALL(nvrtcCreateProgram, (Handle* program), *program = create(Program))
CALL(nvrtcCompileProgram, (Handle program), REQUIRE(holds(Program, program)); compilations++)
CALL(nvrtcGetProgramLogSize, (Handle, size_t* bytes), *bytes = 1)
CALL(nvrtcGetProgramLog, (Handle, char* log), *log = 0)
CALL(nvrtcGetCUBINSize, (Handle, size_t* bytes), *bytes = 6)
CALL(nvrtcGetCUBIN, (Handle, char* cubin), strcpy(cubin, "cubin"))
CALL(nvrtcDestroyProgram, (Handle* program), REQUIRE(live[Program].erase(*program)))

CALL(cuInit, (unsigned flags), REQUIRE(flags == 0))
CALL(cuDriverGetVersion, (int* driver), *driver = version() * 1000)
CALL(cuDeviceGetCount, (int* count), *count = 1)
CALL(cuDeviceGet, (int* device, int ordinal), REQUIRE(ordinal == 0); *device = 0)
CALL(cuDeviceGetName, (char* name, int bytes), snprintf(name, bytes, "Hollow GPU"))
CALL(cuDeviceGetAttribute, (int* value), *value = getenv("HOLLOW_ATTRIBUTE") ? atoi(getenv("HOLLOW_ATTRIBUTE")) : 8)
CALL(cuDevicePrimaryCtxRetain, (Handle* context), *context = 1)
CALL(cuCtxSetCurrent, (Handle context), has_context = context == 1)
CALL(cuDeviceGetDefaultMemPool, (Handle* pool), *pool = 1)
CALL(cuMemPoolSetAttribute, (Handle pool), REQUIRE(pool == 1))
IN_CONTEXT(cuModuleLoadData, (Handle* module, const char* image), REQUIRE(!strcmp(image, "cubin")); *module = 1)
IN_CONTEXT(cuModuleGetFunction, (Handle* function, Handle module), REQUIRE(module == 1); *function = create(Function))

IN_CONTEXT(cuCtxGetStreamPriorityRange, (int* least, int* greatest), *least = 0, *greatest = -5)
IN_CONTEXT(cuStreamCreateWithPriority, (Handle* stream), *stream = create(Stream))
IN_CONTEXT(cuStreamDestroy_v2, (Handle stream), REQUIRE(live[Stream].erase(stream)))
IN_CONTEXT(cuStreamSynchronize, (Handle stream), REQUIRE(holds(Stream, stream)); host_waits++)
IN_CONTEXT(cuStreamWaitEvent, (Handle stream, Handle event), REQUIRE(holds(Stream, stream) && holds(Event, event)))
IN_CONTEXT(cuEventCreate, (Handle* event), *event = create(Event))
IN_CONTEXT(cuEventRecord, (Handle event, Handle stream), REQUIRE(holds(Event, event) && holds(Stream, stream)))
IN_CONTEXT(cuEventSynchronize, (Handle event), REQUIRE(holds(Event, event)); host_waits++)
IN_CONTEXT(cuEventDestroy_v2, (Handle event), REQUIRE(live[Event].erase(event)))

IN_CONTEXT(cuMemHostAlloc, (void** memory, size_t bytes), live[Pinned][Handle(*memory = malloc(bytes))] = bytes)
IN_CONTEXT(cuMemFreeHost, (void* memory), REQUIRE(live[Pinned].erase(Handle(memory))); free(memory))
IN_CONTEXT(cuMemAllocAsync, (Handle* buffer, size_t bytes, Handle stream),
           REQUIRE(bytes > 0 && holds(Stream, stream)); *buffer = create(Buffer, bytes))
IN_CONTEXT(cuMemFreeAsync, (Handle buffer, Handle stream), REQUIRE(holds(Stream, stream) && live[Buffer].erase(buffer)))
// A copy from pageable memory may block the host.
IN_CONTEXT(cuMemcpyHtoDAsync_v2, (Handle to, Handle from, size_t bytes, Handle stream),
           REQUIRE(holds(Buffer, to, bytes) && holds(Pinned, from, bytes) && holds(Stream, stream)))
IN_CONTEXT(cuMemcpyDtoHAsync_v2, (void* to, Handle from, size_t bytes, Handle stream),
           REQUIRE(holds(Buffer, from, bytes) && holds(Stream, stream)); memset(to, 0, bytes))
IN_CONTEXT(cuLaunchKernel,
           (Handle function, int blocks, int grid_y, int grid_z, int threads, int block_y, int block_z, int,
            Handle stream, void** arguments, void** extra),
           REQUIRE(holds(Function, function) && holds(Stream, stream) && arguments[0] && !extra);
           REQUIRE(blocks > 0 && threads == 256 && grid_y * grid_z * block_y * block_z == 1); launches++)

static void gemm(Handle blas, const float* alpha, Handle a, Handle b, const float* beta, Handle c) {
    REQUIRE(holds(Blas, blas) && *alpha == 1 && (*beta == 0 || *beta == 1));
    REQUIRE(holds(Buffer, a) && holds(Buffer, b) && holds(Buffer, c));
    launches++;
}

CALL(cublasGetProperty, (int, int* value), *value = version())
IN_CONTEXT(cublasCreate_v2, (Handle* blas), *blas = create(Blas))
IN_CONTEXT(cublasDestroy_v2, (Handle blas), REQUIRE(live[Blas].erase(blas)))
IN_CONTEXT(cublasSetStream_v2, (Handle blas, Handle stream), REQUIRE(holds(Blas, blas) && holds(Stream, stream)))
IN_CONTEXT(cublasSetMathMode, (Handle blas), REQUIRE(holds(Blas, blas)))
IN_CONTEXT(cublasGemmEx,
           (Handle blas, int op_a, int op_b, int m, int n, int k, const float* alpha, Handle a, int, int lda,
            Handle b, int, int ldb, const float* beta, Handle c, int, int ldc),
           REQUIRE(lda >= (op_a ? k : m) && ldb >= (op_b ? n : k) && ldc >= m); gemm(blas, alpha, a, b, beta, c))
IN_CONTEXT(cublasGemmStridedBatchedEx,
           (Handle blas, int op_a, int op_b, int m, int n, int k, const float* alpha, Handle a, int, int lda, long,
            Handle b, int, int ldb, long, const float* beta, Handle c, int, int ldc, long stride_c, int batch),
           REQUIRE(lda >= (op_a ? k : m) && ldb >= (op_b ? n : k) && ldc >= m);
           REQUIRE(batch > 0 && stride_c >= long(ldc) * n); gemm(blas, alpha, a, b, beta, c))
