// Values that depend only on an element's position in the whole tensor.

enum class Pattern : int { Position, Uniform, Normal, Integer };

struct GenerateParams {
    Address out;
    i64 count;
    i64 first;
    i64 shape[MAX_DIMS];
    i64 strides[MAX_DIMS];
    u64 seed;
    i64 integer_low;
    u64 span;
    float low;
    // The width of a uniform range, or a standard deviation.
    float scale;
    i64 dims;
    DType dtype;
    Pattern pattern;
};

DEVICE u64 mix(u64 bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    return bits ^ bits >> 31;
}

DEVICE float fraction(u64 bits) { return float(unsigned(bits & 0xffffff)) * 0x1p-24f; }

KERNEL(generate, GenerateParams) {
    FOR_EACH_IN_GRID(at, p.count) {
        i64 position = p.first, rest = at;
        for (i64 dim = p.dims - 1; dim >= 0; dim--) {
            position += rest % p.shape[dim] * p.strides[dim];
            rest /= p.shape[dim];
        }
        u64 bits = mix(mix(p.seed) + u64(position + 1) * 0x9e3779b97f4a7c15ull);
        if (p.pattern == Pattern::Position || p.pattern == Pattern::Integer) {
            i64 value = p.pattern == Pattern::Position ? position : add(p.integer_low, i64(bits % p.span));
            WITH_STORED(p.dtype, store(element<T>(p.out, at), convert<T>(value)))
        } else {
            float value = p.low + p.scale * fraction(bits >> 40);
            if (p.pattern == Pattern::Normal) {
                float radius = sqrtf(-2.0f * logf(fraction(bits >> 40) + fraction(1)));
                value = p.scale * radius * cosf(6.283185307179586f * fraction(bits));
            }
            WITH_STORED(p.dtype, store(element<T>(p.out, at), convert<T>(value)))
        }
    }
}
