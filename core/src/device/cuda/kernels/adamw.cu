// Fused AdamW. The items travel in the launch's parameters, so nothing is uploaded. The counters
// advance in a launch of their own, since many blocks of the update need each.

// As many as fit the 4 KiB that every driver allows for parameters.
constexpr int ADAMW_ITEMS = 64;
// The elements that a block updates at a time.
constexpr int ADAMW_CHUNK = THREADS * 4;

struct AdamWItem {
    Address value;
    Address gradient;
    Address mean;
    Address square;
    Address step;
    i64 len;
    // The chunks of the items before this one.
    i64 first_chunk;
};

struct AdamWParams {
    AdamWItem items[ADAMW_ITEMS];
    // Room for a `Correction` per item.
    Address corrections;
    i64 count;
    i64 chunks;
    double lr;
    double beta1;
    double beta2;
    double eps;
    double weight_decay;
};

struct alignas(8) Correction {
    float step_size;
    float root_scale;
};

KERNEL(adamw_advance, AdamWParams) {
    FOR_EACH_IN_GRID(at, p.count) {
        float step = load<float>(p.items[at].step) + 1.0f;
        store(p.items[at].step, step);
        double step_size = p.lr / (1.0 - pow(p.beta1, double(step)));
        double root_scale = 1.0 / sqrt(1.0 - pow(p.beta2, double(step)));
        store(element<Correction>(p.corrections, at), Correction{float(step_size), float(root_scale)});
    }
}

KERNEL(adamw_update, AdamWParams) {
    float decay = float(1.0 - p.lr * p.weight_decay), eps = float(p.eps);
    float beta1 = float(p.beta1), rest1 = float(1.0 - p.beta1);
    float beta2 = float(p.beta2), rest2 = float(1.0 - p.beta2);
    int at = 0;
    for (i64 chunk = blockIdx.x; chunk < p.chunks; chunk += gridDim.x) {
        while (at + 1 < p.count && p.items[at + 1].first_chunk <= chunk) at++;
        const AdamWItem& item = p.items[at];
        i64 first = (chunk - item.first_chunk) * ADAMW_CHUNK + threadIdx.x * 4, count = item.len - first;
        if (count <= 0) continue;
        Correction correction = load<Correction>(element<Correction>(p.corrections, at));
        Pack<float, 4> values = load_pack<float, 4>(element<float>(item.value, first), 1, count);
        Pack<float, 4> gradients = load_pack<float, 4>(element<float>(item.gradient, first), 1, count);
        Pack<float, 4> means = load_pack<float, 4>(element<float>(item.mean, first), 1, count);
        Pack<float, 4> squares = load_pack<float, 4>(element<float>(item.square, first), 1, count);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float gradient = gradients.at[i];
            means.at[i] = beta1 * means.at[i] + rest1 * gradient;
            squares.at[i] = beta2 * squares.at[i] + rest2 * gradient * gradient;
            float root = sqrtf(squares.at[i]) * correction.root_scale + eps;
            values.at[i] = values.at[i] * decay - correction.step_size * means.at[i] / root;
        }
        store_pack(element<float>(item.value, first), 1, count, values);
        store_pack(element<float>(item.mean, first), 1, count, means);
        store_pack(element<float>(item.square, first), 1, count, squares);
    }
}
