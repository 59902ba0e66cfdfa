// Row lookups and their gradient.

struct TableParams {
    Address table;
    Address indices;
    Address rows;
    // An `int` that becomes 1 when an index is outside the whole table.
    Address flag;
    i64 count;
    // In bytes for `lookup`, in elements for `scatter_add`.
    i64 width;
    i64 first_row;
    i64 local_rows;
    i64 total_rows;
};

// The local row of index number `at`, or -1 where this rank does not hold it.
DEVICE i64 local_row(const TableParams& p, i64 at) {
    i64 row = load<i64>(element<i64>(p.indices, at));
    if (row < 0 || row >= p.total_rows) {
        store(p.flag, 1);
        return -1;
    }
    return row >= p.first_row && row - p.first_row < p.local_rows ? row - p.first_row : -1;
}

// Copies rows in units of `T`, whose size divides their width and both addresses.
template <class T> DEVICE void lookup(const TableParams& p) {
    i64 units = p.width / i64(sizeof(T));
    FOR_EACH_IN_GRID(at, p.count * units) {
        i64 row = local_row(p, at / units);
        store(element<T>(p.rows, at), row < 0 ? T{} : load<T>(element<T>(p.table, row * units + at % units)));
    }
}

KERNEL(lookup_1, TableParams) { lookup<unsigned char>(p); }
KERNEL(lookup_2, TableParams) { lookup<unsigned short>(p); }
KERNEL(lookup_4, TableParams) { lookup<unsigned>(p); }
KERNEL(lookup_16, TableParams) { lookup<Pack<unsigned, 4>>(p); }

// A row belongs to one block and a column to one thread, which meets the indices in rising order.
// Atomic additions would be simpler, but their order varies and replicas would drift apart.
KERNEL(scatter_add, TableParams) {
    __shared__ i64 own_rows[THREADS];
    for (i64 tile = 0; tile < p.count; tile += THREADS) {
        i64 row = tile + threadIdx.x < p.count ? local_row(p, tile + threadIdx.x) : -1;
        bool is_own = row >= 0 && row % gridDim.x == blockIdx.x;
        own_rows[threadIdx.x] = is_own ? row : -1;
        if (!__syncthreads_or(is_own)) continue;
        for (i64 column = threadIdx.x * 4; column < p.width; column += THREADS * 4) {
            for (int at = 0; at < THREADS; at++) {
                if (own_rows[at] < 0) continue;
                Address to = element<float>(p.table, own_rows[at] * p.width + column);
                Address from = element<float>(p.rows, (tile + at) * p.width + column);
                Pack<float, 4> sums = load_pack<float, 4>(to, 1, p.width - column);
                Pack<float, 4> addends = load_pack<float, 4>(from, 1, p.width - column);
#pragma unroll
                for (int i = 0; i < 4; i++) sums.at[i] += addends.at[i];
                store_pack(to, 1, p.width - column, sums);
            }
        }
        __syncthreads();
    }
}
