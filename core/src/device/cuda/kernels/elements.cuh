// Stored types, their conversions, and accesses to several elements at once. No CUDA header is
// needed, so NVRTC alone can compile the kernels.

using i64 = long long;
using u64 = unsigned long long;
using Address = u64;

// Threads in every block.
constexpr int THREADS = 256;
constexpr int MAX_DIMS = 6;
constexpr i64 I64_MAX = 0x7fffffffffffffff;
constexpr i64 I64_MIN = -I64_MAX - 1;

struct Bool { unsigned char byte; };
struct Bf16 { unsigned short bits; };

enum class DType : int { Bool, I64, Bf16, F32 };

// Runs the statement with `T` as the stored type of `dtype`.
#define WITH_STORED(dtype, ...)                                       \
    switch (dtype) {                                                  \
        case DType::Bool: { using T = Bool; __VA_ARGS__; break; }     \
        case DType::I64: { using T = i64; __VA_ARGS__; break; }       \
        case DType::Bf16: { using T = Bf16; __VA_ARGS__; break; }     \
        case DType::F32: { using T = float; __VA_ARGS__; break; }     \
    }

// Visits `0..count` with the whole grid, neighbouring threads taking neighbouring values.
#define FOR_EACH_IN_GRID(at, count) \
    for (i64 at = i64(blockIdx.x) * THREADS + threadIdx.x; at < (count); at += i64(gridDim.x) * THREADS)

template <class T> DEVICE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE bool is_nan(T a) { return a != a; }
template <class T> DEVICE T maximum(T a, T b) { return a > b || is_nan(a) ? a : b; }
template <class T> DEVICE T minimum(T a, T b) { return a < b || is_nan(a) ? a : b; }

// Integer arithmetic wraps, which C++ promises only for unsigned types.
template <class T> DEVICE T add(T a, T b) { return a + b; }
template <class T> DEVICE T multiply(T a, T b) { return a * b; }
DEVICE i64 add(i64 a, i64 b) { return i64(u64(a) + u64(b)); }
DEVICE i64 multiply(i64 a, i64 b) { return i64(u64(a) * u64(b)); }

// The value of a stored element, exactly.
DEVICE i64 widen(Bool x) { return x.byte; }
DEVICE i64 widen(i64 x) { return x; }
DEVICE float widen(Bf16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
DEVICE float widen(float x) { return x; }

template <class C> DEVICE void assign(Bool& to, C x) { to.byte = x != 0; }
template <class C> DEVICE void assign(float& to, C x) { to = float(x); }
DEVICE void assign(i64& to, i64 x) { to = x; }
DEVICE void assign(i64& to, float x) {
    to = is_nan(x) ? 0 : x >= 0x1p63f ? I64_MAX : x <= -0x1p63f ? I64_MIN : i64(x);
}
template <class C> DEVICE void assign(Bf16& to, C x) {
    unsigned bits = __float_as_uint(float(x));
    unsigned nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    to.bits = (unsigned short)(is_nan(float(x)) ? bits >> 16 | 0x40 : nearest_even);
}

template <class To, class From> DEVICE To convert(From x) {
    To to;
    assign(to, x);
    return to;
}

template <class T> DEVICE Address element(Address base, i64 index) {
    return base + u64(index) * sizeof(T);
}

// The alignment lets the compiler move a pack in one access of up to 16 bytes.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T at[N]; };

template <class T, int N> DEVICE bool is_whole_pack(Address first, i64 stride, i64 count) {
    return stride == 1 && count >= N && first % alignof(Pack<T, N>) == 0;
}

// Loads up to `N` of the `count` elements from `first`. The rest of the pack is zero.
template <class T, int N> DEVICE Pack<T, N> load_pack(Address first, i64 stride, i64 count) {
    if (is_whole_pack<T, N>(first, stride, count)) return load<Pack<T, N>>(first);
    Pack<T, N> pack = {};
#pragma unroll
    for (int i = 0; i < N; i++) {
        if (i < count) pack.at[i] = load<T>(element<T>(first, i * stride));
    }
    return pack;
}

template <class T, int N> DEVICE void store_pack(Address first, i64 stride, i64 count, Pack<T, N> pack) {
    if (is_whole_pack<T, N>(first, stride, count)) return store(first, pack);
#pragma unroll
    for (int i = 0; i < N; i++) {
        if (i < count) store(element<T>(first, i * stride), pack.at[i]);
    }
}

template <class To, class From, int N> DEVICE Pack<To, N> convert_pack(Pack<From, N> from) {
    Pack<To, N> to;
#pragma unroll
    for (int i = 0; i < N; i++) assign(to.at[i], widen(from.at[i]));
    return to;
}
