// The kernels, compiled for the host. This file takes the place of `kernels/prelude.cuh`: it supplies
// thread indices and barriers, and lets `threads.rs` check every access to device memory.

#include <math.h>
#include <stddef.h>
#include <string.h>

struct Index { unsigned x; };

// An allocation that the launch may read, and perhaps write, without asking again.
struct Window {
    unsigned long long start, end;
};

// Mirrors `Launch` in `threads.rs`.
struct Launch {
    Index thread, block, grid;
    // Suspends the thread until its block arrives. Returns whether any thread passed `true`.
    bool (*barrier)(Launch*, bool);
    // Returns the allocation around an access, or an empty window after noting the violation.
    Window (*admit)(Launch*, unsigned long long address, size_t bytes, size_t alignment, bool is_write);
    // The latest windows, for reading and for writing.
    Window windows[2][4];
};

static thread_local Launch* launch;

#define threadIdx (launch->thread)
#define blockIdx (launch->block)
#define gridDim (launch->grid)
#define __shared__ static thread_local
#define DEVICE static inline

DEVICE bool __syncthreads_or(bool vote) { return launch->barrier(launch, vote); }
DEVICE void __syncthreads() { __syncthreads_or(false); }
DEVICE float __uint_as_float(unsigned bits) { float x; memcpy(&x, &bits, sizeof x); return x; }
DEVICE unsigned __float_as_uint(float x) { unsigned bits; memcpy(&bits, &x, sizeof x); return bits; }

__attribute__((noinline)) static bool may_access(unsigned long long address, size_t bytes, size_t alignment, bool is_write) {
    Window* windows = launch->windows[is_write];
    for (int i = 0; i < 4 && (address & (alignment - 1)) == 0; i++) {
        if (windows[i].start <= address && address < windows[i].end && bytes <= windows[i].end - address) return true;
    }
    memmove(windows + 1, windows, 3 * sizeof(Window));
    windows[0] = launch->admit(launch, address, bytes, alignment, is_write);
    return windows[0].end != 0;
}

template <class T> DEVICE T load(unsigned long long address) {
    T value = {};
    if (may_access(address, sizeof(T), alignof(T), false)) memcpy(&value, (const void*)address, sizeof(T));
    return value;
}

template <class T> DEVICE void store(unsigned long long address, T value) {
    if (may_access(address, sizeof(T), alignof(T), true)) memcpy((void*)address, &value, sizeof(T));
}

// The start of this struct mirrors `HostKernel` in `threads.rs`.
struct HostKernel {
    size_t params_bytes;
    void (*run_thread)(Launch*, const void* params);
    const char* name;
    const HostKernel* next;
};

static const HostKernel* kernels;

static const HostKernel* enlist(const HostKernel* kernel) {
    const HostKernel* next = kernels;
    kernels = kernel;
    return next;
}

extern "C" const HostKernel* shardcheck_host_kernel(const char* name) {
    const HostKernel* kernel = kernels;
    while (kernel && strcmp(kernel->name, name) != 0) kernel = kernel->next;
    return kernel;
}

#define KERNEL(name, Params)                                                    \
    static void name##_body(const Params&);                                     \
    static void name##_thread(Launch* current, const void* params) {            \
        launch = current;                                                       \
        name##_body(*static_cast<const Params*>(params));                       \
    }                                                                           \
    static const HostKernel name##_kernel = {                                   \
        sizeof(Params), name##_thread, #name, enlist(&name##_kernel)};          \
    static void name##_body(const Params& p)

#include "../kernels/elements.cuh"

#include "../kernels/adamw.cu"
#include "../kernels/generate.cu"
#include "../kernels/lanes.cu"
#include "../kernels/map.cu"
#include "../kernels/matmul.cu"
#include "../kernels/rows.cu"
#include "../kernels/table.cu"
