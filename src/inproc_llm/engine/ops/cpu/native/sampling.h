/* From logits to tokens, as reference/sampling.py defines it: Gumbel-max, with no sorting. */

typedef struct {
    int32_t *out;
    float *floors; /* May be NULL. */
    const float *logits;
    const SampleRow *settings;
    int64_t width;
} Sample;

/* The first place of the largest value; -1 if there is a NaN, or nothing above -infinity. */
static int32_t place_of_largest(const float *x, int64_t width) {
    Floats most = splat(-INFINITY);
    Ints places = {0}, nans = {0};
    for (int32_t n = 0; n < width; n += LANES) {
        Floats value = load_upto(x + n, width - n, -INFINITY);
        Ints higher = value > most;
        places = (higher & (lane_numbers() + n)) | (~higher & places);
        nans |= value != value;
        most = maximum(value, most);
    }
    float top = lane_max(most);
    int32_t first = INT32_MAX;
    for (int lane = 0; lane < LANES; lane++) {
        if (nans[lane]) return -1;
        if (most[lane] == top && places[lane] < first) first = places[lane];
    }
    return top > -INFINITY ? first : -1;
}

/* The total of the weights (1 each, if NULL) of the tokens whose logit is at least `floor`. */
INLINE float mass_from(const float *logits, const float *weights, int64_t width, float floor) {
    /* Several sums, so that small weights are not lost beside a large total. */
    Floats sums[4] = {0};
    for (int64_t n = 0; n < width; n += 4 * LANES)
        UNROLLED for (int part = 0; part < 4; part++) {
            Floats weight = weights ? load(weights + n + part * LANES) : splat(1);
            sums[part] += choose(load(logits + n + part * LANES) >= floor, weight, splat(0));
        }
    return lane_sum(sums[0] + sums[1] + (sums[2] + sums[3]));
}

/* Integers that are ordered as the floats are, and back. */
INLINE int64_t rank_of(float x) { return x < 0 ? -(int64_t)bits_of(-x) : bits_of(fabsf(x)); }
INLINE float at_rank(int64_t rank) { return rank < 0 ? -from_bits(-rank) : from_bits(rank); }

/* The highest floor from `low` to `high` that keeps at least `wanted` of the mass. */
static float highest_floor(const float *logits, const float *weights, int64_t width, float wanted,
                           float low, float high) {
    int64_t enough = rank_of(low), too_high = rank_of(high) + 1;
    while (too_high - enough > 1) {
        int64_t middle = enough + (too_high - enough) / 2;
        if (mass_from(logits, weights, width, at_rank(middle)) >= wanted)
            enough = middle;
        else
            too_high = middle;
    }
    return at_rank(enough);
}

INLINE Words mix(Words x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
}

INLINE Floats exponential_noise(Words tokens, Words first_key, Words second_key) {
    Words bits = mix(mix(tokens ^ first_key) + second_key);
    Floats uniform = (__builtin_convertvector((Ints)(bits >> 1), Floats) + 0.5f) * 0x1p-31f;
    uniform = -maximum(-uniform, splat(0x1p-24f - 1));
    /* -ln(1 - u), corrected for the rounding of 1 - u: the smallest values decide the draw. */
    Floats rest = 1.0f - uniform;
    return choose(rest == 1.0f, uniform, logarithm(rest) * (uniform / (rest - 1.0f)));
}

static int32_t draw(const float *row, int64_t width, float best, const SampleRow *settings,
                    float *kept_from, Worker *worker) {
    const int64_t padded = round_up(width, 4 * LANES);
    float *logits = worker_scratch(worker, 8 * padded);
    if (!logits) return -1;
    float *weights = logits + padded;
    for (int64_t n = 0; n < padded; n += LANES) {
        Floats logit = load_upto(row + lesser(n, width), width - n, -INFINITY);
        store(logits + n, logit);
        store(weights + n, exponential((logit - best) / settings->temperature));
    }
    float floor = -INFINITY;
    if (settings->top_k > 0 && settings->top_k < width)
        floor = highest_floor(logits, NULL, padded, settings->top_k, floor, best);
    if (settings->top_p < 1) {
        float wanted = settings->top_p * mass_from(logits, weights, padded, floor);
        floor = highest_floor(logits, weights, padded, wanted, floor, best);
    }
    *kept_from = floor;
    Words first_key = mix((Words){0} + (settings->seed_low + settings->position * 0x9e3779b9u));
    Words second_key = mix(first_key ^ settings->seed_high);
    for (int32_t n = 0; n < padded; n += LANES) {
        Floats weight = load(weights + n);
        Ints allowed = (load(logits + n) >= floor) & (weight >= settings->min_p);
        Floats noise = exponential_noise((Words)(lane_numbers() + n), first_key, second_key);
        store(weights + n, choose(allowed, weight, splat(0)) / noise);
    }
    return place_of_largest(weights, width);
}

static void sample_row(const void *arguments, int64_t row, Worker *worker) {
    const Sample *args = arguments;
    const float *logits = args->logits + row * args->width;
    int32_t token = place_of_largest(logits, args->width);
    float floor = -INFINITY;
    if (token >= 0 && args->settings[row].temperature > 0 && logits[token] < INFINITY)
        token = draw(logits, args->width, logits[token], args->settings + row, &floor, worker);
    if (args->floors) args->floors[row] = floor;
    args->out[row] = token;
}

static void sample(ThreadPool *pool, const void *arguments, int64_t rows) {
    each_row(pool, sample_row, arguments, rows, ((const Sample *)arguments)->width);
}
