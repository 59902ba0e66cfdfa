// Reductions and running sums along the middle dimension of `[outer, len, inner]`.
//
// A team of threads works on one part of one lane, and a block holds `THREADS / team` teams. A lane
// cut into several parts takes two launches, of which the first leaves a total per part. The order
// of additions depends on sizes alone, never on addresses or timing. Floats accumulate in `double`.

enum class Fold : int { Sum, SumOfSquares, Prod, Max, Min, ArgMax };

struct LanesParams {
    Address input;
    Address out;
    // `[outer, parts, inner]` totals.
    Address totals;
    i64 lanes;
    i64 len;
    i64 inner;
    i64 parts;
    i64 part_len;
    // Parts times the blocks that it takes to cover the lanes.
    i64 jobs;
    // A power of two.
    int team;
    DType dtype;
    Fold fold;
    // Whether the input is the totals of an earlier launch.
    int is_second_stage;
};

template <class C> struct alignas(16) Total {
    C value;
    // Where the maximum is, for `ArgMax`.
    i64 position;
};

// A thread's place in its block. Neighbouring threads touch neighbouring elements.
struct Seat {
    int team;
    int member;
    // From a thread to the next member of its team.
    int step;
};

DEVICE Seat seat_of_thread(const LanesParams& p) {
    int thread = threadIdx.x, teams = THREADS / p.team;
    return p.inner == 1 ? Seat{thread / p.team, thread % p.team, 1} : Seat{thread % teams, thread / teams, teams};
}

// What a team works on: positions `start..end` of a lane whose first element is at index `first`.
struct Span {
    bool exists;
    i64 lane, first, part, start, end, first_total;
};

DEVICE Span span_of_team(const LanesParams& p, i64 job, Seat seat) {
    i64 lane = job / p.parts * (THREADS / p.team) + seat.team, part = job % p.parts;
    i64 outer = lane / p.inner, inner = lane % p.inner;
    i64 start = part * p.part_len, end = lesser(start + p.part_len, p.len);
    return {lane < p.lanes, lane, outer * p.len * p.inner + inner, part, start, end, outer * p.parts * p.inner + inner};
}

DEVICE double highest(double) { return double(__uint_as_float(0x7f800000)); }
DEVICE i64 highest(i64) { return I64_MAX; }
DEVICE double lowest(double, DType) { return -highest(0.0); }
DEVICE i64 lowest(i64, DType dtype) { return dtype == DType::Bool ? 0 : I64_MIN; }

template <class C> DEVICE Total<C> identity(Fold fold, DType dtype) {
    bool is_max = fold == Fold::Max || fold == Fold::ArgMax;
    return {is_max ? lowest(C(), dtype) : fold == Fold::Min ? highest(C()) : C(fold == Fold::Prod), I64_MAX};
}

template <class C> DEVICE Total<C> combine(Fold fold, Total<C> a, Total<C> b) {
    switch (fold) {
        case Fold::Prod: return {multiply(a.value, b.value), 0};
        case Fold::Max: return {maximum(a.value, b.value), 0};
        case Fold::Min: return {minimum(a.value, b.value), 0};
        case Fold::ArgMax: {
            bool ties = a.value == b.value || (is_nan(a.value) && is_nan(b.value));
            return (ties ? a.position < b.position : a.value > b.value || is_nan(a.value)) ? a : b;
        }
        default: return {add(a.value, b.value), 0};
    }
}

template <class C, class T> DEVICE Total<C> total_of(Fold fold, T stored, i64 position) {
    C value = C(widen(stored));
    return {fold == Fold::SumOfSquares ? multiply(value, value) : value, position};
}

template <class C> DEVICE Total<C> total_of(Fold, Total<C> total, i64) { return total; }

// One member's share of a span, taken `N` consecutive positions at a time.
template <class C, class T, int N> DEVICE Total<C> fold_share(const LanesParams& p, Fold fold, Span span, Seat seat) {
    Total<C> total = identity<C>(fold, p.dtype);
#pragma unroll 1
    for (i64 at = span.start + seat.member * N; at < span.end; at += p.team * N) {
        Pack<T, N> pack = load_pack<T, N>(element<T>(p.input, span.first + at * p.inner), p.inner, span.end - at);
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (at + i < span.end) total = combine(fold, total, total_of<C>(fold, pack.at[i], at + i));
        }
    }
    return total;
}

// `T` is a stored type that accumulates in `C`.
template <class C, class T, int N> DEVICE void reduce(const LanesParams& p) {
    __shared__ Total<C> shares[THREADS];
    Seat seat = seat_of_thread(p);
    for (i64 job = blockIdx.x; job < p.jobs; job += gridDim.x) {
        Span span = span_of_team(p, job, seat);
        Total<C> total = identity<C>(p.fold, p.dtype);
        if (span.exists) {
            // Sums and maxima carry softmax and the norms, so they get loops without a switch.
            total = p.is_second_stage     ? fold_share<C, Total<C>, 1>(p, p.fold, span, seat)
                    : p.fold == Fold::Sum ? fold_share<C, T, N>(p, Fold::Sum, span, seat)
                    : p.fold == Fold::Max ? fold_share<C, T, N>(p, Fold::Max, span, seat)
                                          : fold_share<C, T, N>(p, p.fold, span, seat);
        }
        for (int half = p.team / 2; half > 0; half /= 2) {
            if (seat.member >= half && seat.member < 2 * half) shares[threadIdx.x] = total;
            __syncthreads();
            if (seat.member < half) total = combine(p.fold, total, shares[threadIdx.x + half * seat.step]);
        }
        if (span.exists && seat.member == 0) {
            if (p.parts > 1) store(element<Total<C>>(p.totals, span.first_total + span.part * p.inner), total);
            else if (p.fold == Fold::ArgMax) store(element<i64>(p.out, span.lane), total.position);
            else store(element<T>(p.out, span.lane), convert<T>(total.value));
        }
        // The next job overwrites the shares.
        if (p.team > 1) __syncthreads();
    }
}

KERNEL(reduce_bool, LanesParams) { reduce<i64, Bool, 16>(p); }
KERNEL(reduce_i64, LanesParams) { reduce<i64, i64, 2>(p); }
KERNEL(reduce_bf16, LanesParams) { reduce<double, Bf16, 8>(p); }
KERNEL(reduce_f32, LanesParams) { reduce<double, float, 4>(p); }

// A team scans one element per member at a time, and carries the sum on.
template <class C, class T> DEVICE void cumsum(const LanesParams& p) {
    __shared__ C sums[THREADS];
    Seat seat = seat_of_thread(p);
    for (i64 job = blockIdx.x; job < p.jobs; job += gridDim.x) {
        Span span = span_of_team(p, job, seat);
        C carry = 0;
        for (i64 part = 0; span.exists && part < span.part; part++) {
            carry = add(carry, load<Total<C>>(element<Total<C>>(p.totals, span.first_total + part * p.inner)).value);
        }
        // Teams without a lane go round too, since every thread must reach every barrier.
        for (i64 tile = span.start; tile < span.end; tile += p.team) {
            bool is_inside = span.exists && tile + seat.member < span.end;
            i64 index = span.first + (tile + seat.member) * p.inner;
            C sum = is_inside ? C(widen(load<T>(element<T>(p.input, index)))) : 0;
            if (seat.member == 0) sum = add(carry, sum);
            for (int reach = 1; reach < p.team; reach *= 2) {
                sums[threadIdx.x] = sum;
                __syncthreads();
                if (seat.member >= reach) sum = add(sums[threadIdx.x - reach * seat.step], sum);
                __syncthreads();
            }
            if (is_inside) store(element<T>(p.out, index), convert<T>(sum));
            sums[threadIdx.x] = sum;
            __syncthreads();
            carry = sums[threadIdx.x + (p.team - 1 - seat.member) * seat.step];
            __syncthreads();
        }
    }
}

KERNEL(cumsum_i64, LanesParams) { cumsum<i64, i64>(p); }
KERNEL(cumsum_bf16, LanesParams) { cumsum<double, Bf16>(p); }
KERNEL(cumsum_f32, LanesParams) { cumsum<double, float>(p); }
