// Softmax, layer norm and cross entropy. A team of threads works on a row, and a block holds
// `THREADS / team` teams. Each pass reads the row again, which by then is in the cache.

enum class RowOp : int { Softmax, LogSoftmax, LayerNorm, CrossEntropy };

// An array that the launch lacks has a null address.
struct RowsParams {
    Address input;
    Address gradient;
    Address out;
    Address aside;
    Address weight;
    Address bias;
    Address targets;
    i64 count;
    i64 len;
    // Row `r` sees the positions up to `first_query + r % queries`.
    i64 first_query;
    i64 queries;
    float scale;
    float eps;
    // A power of two.
    int team;
    DType dtype;
    DType out_dtype;
    RowOp op;
};

// A team's row. A team without one has a length of 0, and goes round for the barriers alone.
struct Row {
    i64 index, len, seen;
};

#define FOR_EACH_ROW(row, index)                                                              \
    for (i64 index = i64(blockIdx.x) * (THREADS / p.team); index < p.count;                   \
         index += i64(gridDim.x) * (THREADS / p.team))                                        \
        if (Row row = row_at(p, index + threadIdx.x / p.team); true)

// Visits this thread's share of `0..end`.
#define FOR_EACH_IN_TEAM(at, end) for (i64 at = threadIdx.x % p.team; at < (end); at += p.team)

DEVICE Row row_at(const RowsParams& p, i64 index) {
    i64 len = index < p.count ? p.len : 0;
    return {index, len, lesser(len, p.first_query + index % p.queries + 1)};
}

DEVICE float read_float(Address array, DType dtype, i64 index) {
    return dtype == DType::Bf16 ? widen(load<Bf16>(element<Bf16>(array, index))) : load<float>(element<float>(array, index));
}

DEVICE void write_float(Address array, DType dtype, i64 index, float value) {
    if (dtype == DType::Bf16) store(element<Bf16>(array, index), convert<Bf16>(value));
    else store(element<float>(array, index), value);
}

DEVICE float input_at(const RowsParams& p, Row row, i64 at) { return read_float(p.input, p.dtype, row.index * p.len + at) * p.scale; }
DEVICE float gradient_at(const RowsParams& p, Row row, i64 at) { return read_float(p.gradient, p.dtype, row.index * p.len + at); }
DEVICE void put(const RowsParams& p, Row row, i64 at, float value) { write_float(p.out, p.out_dtype, row.index * p.len + at, value); }
DEVICE float weight_at(const RowsParams& p, i64 at) { return p.weight ? read_float(p.weight, DType::F32, at) : 1.0f; }

// The row's target, or -1 if it picks nothing.
DEVICE i64 target_of(const RowsParams& p, Row row) {
    i64 target = row.len > 0 ? load<i64>(element<i64>(p.targets, row.index)) : -1;
    return target >= 0 && target < p.len ? target : -1;
}

// Gives every member the sum or the maximum of all members' values.
DEVICE float across_team(const RowsParams& p, float value, bool is_max = false) {
    __shared__ float values[THREADS];
    int member = threadIdx.x % p.team;
    values[threadIdx.x] = value;
    __syncthreads();
    for (int half = p.team / 2; half > 0; half /= 2) {
        if (member < half) {
            float other = values[threadIdx.x + half];
            values[threadIdx.x] = value = is_max ? maximum(value, other) : value + other;
        }
        __syncthreads();
    }
    value = values[threadIdx.x - member];
    // The next call overwrites the values.
    __syncthreads();
    return value;
}

// A row's largest logit, and the sum of `exp(logit - top)`.
struct Powers {
    float top, total;
};

DEVICE Powers powers_of(const RowsParams& p, Row row) {
    float top = -__uint_as_float(0x7f800000), total = 0;
    FOR_EACH_IN_TEAM(at, row.seen) top = maximum(top, input_at(p, row, at));
    top = across_team(p, top, true);
    FOR_EACH_IN_TEAM(at, row.seen) total += expf(input_at(p, row, at) - top);
    return {top, across_team(p, total)};
}

DEVICE float softmax_at(const RowsParams& p, Row row, Powers powers, i64 at) {
    return at < row.seen ? expf(input_at(p, row, at) - powers.top) / powers.total : 0.0f;
}

// `(x - mean) * scale` has mean 0 and variance 1.
struct Moments {
    float mean, scale;
};

DEVICE Moments moments_of(const RowsParams& p, Row row) {
    float total = 0, squares = 0;
    FOR_EACH_IN_TEAM(at, row.len) total += input_at(p, row, at);
    float mean = across_team(p, total) / float(p.len);
    FOR_EACH_IN_TEAM(at, row.len) {
        float centred = input_at(p, row, at) - mean;
        squares += centred * centred;
    }
    return {mean, 1.0f / sqrtf(across_team(p, squares) / float(p.len) + p.eps)};
}

DEVICE float normalized_at(const RowsParams& p, Row row, Moments moments, i64 at) {
    return (input_at(p, row, at) - moments.mean) * moments.scale;
}

KERNEL(rows_forward, RowsParams) {
    FOR_EACH_ROW(row, first) {
        if (p.op == RowOp::LayerNorm) {
            Moments moments = moments_of(p, row);
            FOR_EACH_IN_TEAM(at, row.len) {
                float bias = p.bias ? read_float(p.bias, DType::F32, at) : 0.0f;
                put(p, row, at, normalized_at(p, row, moments, at) * weight_at(p, at) + bias);
            }
            continue;
        }
        Powers powers = powers_of(p, row);
        float log_total = logf(powers.total);
        if (p.op == RowOp::Softmax) {
            FOR_EACH_IN_TEAM(at, row.len) put(p, row, at, softmax_at(p, row, powers, at));
        } else if (p.op == RowOp::LogSoftmax) {
            FOR_EACH_IN_TEAM(at, row.len) put(p, row, at, input_at(p, row, at) - powers.top - log_total);
        } else if (row.len > 0 && threadIdx.x % p.team == 0) {
            i64 target = target_of(p, row);
            store(element<float>(p.out, row.index), target < 0 ? 0.0f : log_total - (input_at(p, row, target) - powers.top));
        }
    }
}

DEVICE void layer_norm_backward(const RowsParams& p, Row row) {
    Moments moments = moments_of(p, row);
    float mean = 0, slope = 0;
    FOR_EACH_IN_TEAM(at, row.len) {
        float x = normalized_at(p, row, moments, at), gradient = gradient_at(p, row, at);
        if (p.aside) write_float(p.aside, DType::F32, row.index * p.len + at, x * gradient);
        gradient *= weight_at(p, at);
        mean += gradient;
        slope += gradient * x;
    }
    mean = across_team(p, mean) / float(p.len);
    slope = across_team(p, slope) / float(p.len);
    FOR_EACH_IN_TEAM(at, row.len) {
        float gradient = gradient_at(p, row, at) * weight_at(p, at);
        put(p, row, at, (gradient - mean - normalized_at(p, row, moments, at) * slope) * moments.scale);
    }
}

KERNEL(rows_backward, RowsParams) {
    FOR_EACH_ROW(row, first) {
        if (p.op == RowOp::LayerNorm) {
            layer_norm_backward(p, row);
            continue;
        }
        Powers powers = powers_of(p, row);
        float total = 0;
        if (p.op == RowOp::Softmax) {
            FOR_EACH_IN_TEAM(at, row.seen) total += softmax_at(p, row, powers, at) * gradient_at(p, row, at);
            total = across_team(p, total);
            FOR_EACH_IN_TEAM(at, row.len) {
                float weight = softmax_at(p, row, powers, at);
                put(p, row, at, at < row.seen ? weight * (gradient_at(p, row, at) - total) * p.scale : 0.0f);
                if (p.aside) write_float(p.aside, p.out_dtype, row.index * p.len + at, weight);
            }
        } else if (p.op == RowOp::LogSoftmax) {
            FOR_EACH_IN_TEAM(at, row.len) total += gradient_at(p, row, at);
            total = across_team(p, total);
            FOR_EACH_IN_TEAM(at, row.len) put(p, row, at, gradient_at(p, row, at) - softmax_at(p, row, powers, at) * total);
        } else {
            i64 target = target_of(p, row);
            float of_loss = target < 0 ? 0.0f : read_float(p.gradient, DType::F32, row.index);
            FOR_EACH_IN_TEAM(at, row.len) put(p, row, at, (softmax_at(p, row, powers, at) - float(at == target)) * of_loss);
        }
    }
}
