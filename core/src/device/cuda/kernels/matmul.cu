// The product of `int64` matrices, which cuBLAS lacks.

struct Matrices {
    Address address;
    i64 batch_stride;
    i64 row_stride;
    i64 column_stride;
};

struct MatmulParams {
    Matrices lhs;
    Matrices rhs;
    Address out;
    i64 batch;
    i64 m;
    i64 n;
    i64 k;
};

DEVICE i64 entry(const Matrices& of, i64 matrix, i64 row, i64 column) {
    return load<i64>(element<i64>(of.address, matrix * of.batch_stride + row * of.row_stride + column * of.column_stride));
}

KERNEL(matmul_i64, MatmulParams) {
    FOR_EACH_IN_GRID(at, p.batch * p.m * p.n) {
        i64 matrix = at / p.n / p.m, row = at / p.n % p.m, column = at % p.n, sum = 0;
        for (i64 i = 0; i < p.k; i++) {
            sum = add(sum, multiply(entry(p.lhs, matrix, row, i), entry(p.rhs, matrix, i, column)));
        }
        store(element<i64>(p.out, at), sum);
    }
}
