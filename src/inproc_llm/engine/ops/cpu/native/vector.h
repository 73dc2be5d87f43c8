/* Vectors of LANES floats, and the maths that the kernels need on them. */

/* The sanitizers check the same accesses without a copy of every tile, which takes minutes to build. */
#ifdef __SANITIZE_ADDRESS__
#define INLINE static inline
#define UNROLLED
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

INLINE Floats splat(float x) { return x - (Floats){0}; }

INLINE Floats load(const void *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(void *to, Floats x) { memcpy(to, &x, sizeof x); }

/* For a row's end: lanes from `count` on are filled, or not stored. */
INLINE Floats load_upto(const float *from, int64_t count, float fill) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    float lanes[LANES];
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane < count ? from[lane] : fill;
    return load(lanes);
}

INLINE void store_upto(float *to, int64_t count, Floats x) {
    if (__builtin_expect(count >= LANES, 1)) return store(to, x);
    float lanes[LANES];
    store(lanes, x);
    for (int lane = 0; lane < count; lane++) to[lane] = lanes[lane];
}

INLINE Ints lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Ints)load(numbers);
}

INLINE Floats choose(Ints mask, Floats yes, Floats no) {
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

/* `b` where either is NaN. */
INLINE Floats maximum(Floats a, Floats b) {
#if LANES == 16
    return _mm512_max_ps(a, b);
#elif LANES == 8
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

/* a * b + c */
INLINE Floats fused(Floats a, Floats b, Floats c) {
#if LANES == 16
    return _mm512_fmadd_ps(a, b, c);
#elif LANES == 8
    return _mm256_fmadd_ps(a, b, c);
#elif defined(FP_FAST_FMAF)
    UNROLLED for (int lane = 0; lane < LANES; lane++) c[lane] = fmaf(a[lane], b[lane], c[lane]);
    return c;
#else
    return a * b + c;
#endif
}

INLINE float lane_sum(Floats x) {
#if LANES == 16
    return _mm512_reduce_add_ps(x);
#else
    float sum = 0;
    UNROLLED for (int lane = 0; lane < LANES; lane++) sum += x[lane];
    return sum;
#endif
}

INLINE float lane_max(Floats x) {
#if LANES == 16
    return _mm512_reduce_max_ps(x);
#else
    float most = x[0];
    UNROLLED for (int lane = 1; lane < LANES; lane++) most = x[lane] > most ? x[lane] : most;
    return most;
#endif
}

/* e^x to about 2e-7, for x up to 88. Exactly 0 below -87, where it would be denormal. */
INLINE Floats exponential(Floats x) {
    Ints tiny = x < -87.0f;
    x = maximum(splat(-87.0f), x);
    /* Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits. */
    Floats shifted = fused(x, splat(1.44269504f), splat(12582912.0f));
    Floats whole = shifted - 12582912.0f;
    Floats rest = fused(whole, splat(2.12194440e-4f), fused(whole, splat(-0.693359375f), x));
    Floats series = splat(1.0f / 720);
    static const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED for (int n = 0; n < 6; n++) series = fused(series, rest, splat(terms[n]));
    Floats power = (Floats)(((Words)shifted + 127) << 23);
    return (Floats)(~tiny & (Ints)(series * power));
}

/* ln x for normal, positive x. */
INLINE Floats logarithm(Floats x) {
    /* x = 2^power * m with m from 0.707 to 1.414, and ln m = 2 atanh((m - 1) / (m + 1)). */
    Ints power = ((Ints)x - 0x3f3504f3) >> 23;
    Floats m = (Floats)((Words)x - ((Words)power << 23));
    Floats s = (m - 1.0f) / (m + 1.0f), series = splat(2.0f / 9);
    static const float terms[] = {2.0f / 7, 2.0f / 5, 2.0f / 3, 2};
    UNROLLED for (int n = 0; n < 4; n++) series = fused(series, s * s, splat(terms[n]));
    return fused(__builtin_convertvector(power, Floats), splat(0.693147181f), series * s);
}

INLINE Floats sigmoid(Floats x) {
    return 1.0f / (1.0f + exponential(-maximum(splat(-87.0f), x)));
}

INLINE Floats hyperbolic_tangent(Floats x) { return fused(splat(2), sigmoid(x + x), splat(-1)); }

/* Row-wise work is split into tasks of about this many values, or not at all. */
#define TASK_VALUES 16384

typedef void RowFunction(const void *arguments, int64_t row, Worker *worker);

typedef struct {
    RowFunction *function;
    const void *arguments;
    int64_t rows, rows_per_task;
} RowJob;

static void row_task(const void *argument, int64_t index, Worker *worker) {
    const RowJob *job = argument;
    int64_t end = lesser((index + 1) * job->rows_per_task, job->rows);
    for (int64_t row = index * job->rows_per_task; row < end; row++)
        job->function(job->arguments, row, worker);
}

static void each_row(ThreadPool *pool, RowFunction *function, const void *arguments, int64_t rows,
                     int64_t row_values) {
    RowJob job = {function, arguments, rows, divide_up(TASK_VALUES, greater(row_values, 1))};
    pool_run(pool, row_task, &job, divide_up(rows, job.rows_per_task));
}
