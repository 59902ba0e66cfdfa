// How kernels are declared and reach device memory. The host emulation replaces this file alone.

#define DEVICE static __device__ __forceinline__

// Every kernel takes one struct, `p`, which mirrors a struct in `params.rs`.
#define KERNEL(name, Params) \
    extern "C" __global__ void __launch_bounds__(THREADS) name(const __grid_constant__ Params p)

template <class T> DEVICE T load(unsigned long long address) {
    return *reinterpret_cast<const T*>(__cvta_global_to_generic(address));
}

template <class T> DEVICE void store(unsigned long long address, T value) {
    *reinterpret_cast<T*>(__cvta_global_to_generic(address)) = value;
}
