/* Gated DeltaNet, as reference/delta.py defines it. A prompt takes the same steps as decoding, a
 * token at a time, so the way it is chunked changes no bit. */

typedef struct {
    const int32_t *query_start_loc, *seq_lens, *state_indices;
    int64_t max_sequences, max_slots;
} Sequences;

/* Checks the sequences, zeroes the rows of `out` after them, and returns how many there are. */
static int64_t count_sequences(ThreadPool *pool, const Sequences *all, float *out, int64_t rows,
                               int64_t width) {
    int64_t count = 0, row = 0;
    for (; count < all->max_sequences && all->query_start_loc[count + 1] != row; count++) {
        int64_t end = all->query_start_loc[count + 1], slot = all->state_indices[count];
        if (all->query_start_loc[count] != row || end < row || end > rows || slot < 0 ||
            slot >= all->max_slots) {
            worker_fail(pool_caller(pool), FAULT_INDEX);
            return 0;
        }
        row = end;
    }
    memset(out + row * width, 0, 4 * (rows - row) * width);
    return count;
}

INLINE int64_t rows_of(const Sequences *all, int64_t sequence) {
    return all->query_start_loc[sequence + 1] - all->query_start_loc[sequence];
}

INLINE int begins_now(const Sequences *all, int64_t sequence) {
    return all->seq_lens[sequence] == rows_of(all, sequence);
}

typedef struct {
    float *out;
    const float *x, *weight;
    float *state;
    Sequences sequences;
    int64_t taps, width;
} CausalConv;

#define CONV_COLUMNS 512

static void convolve_columns(const void *arguments, int64_t index, Worker *worker) {
    const CausalConv *args = arguments;
    const Sequences *all = &args->sequences;
    const int64_t width = args->width, kept = args->taps - 1, blocks = divide_up(width, CONV_COLUMNS);
    const int64_t sequence = index / blocks, first = index % blocks * CONV_COLUMNS;
    const int64_t rows = rows_of(all, sequence), count = lesser(CONV_COLUMNS, width - first);
    const float *x = args->x + all->query_start_loc[sequence] * width + first;
    float *out = args->out + all->query_start_loc[sequence] * width + first;
    float *conv_state = args->state + all->state_indices[sequence] * kept * width + first;
    for (int64_t n = 0; begins_now(all, sequence) && n < kept; n++)
        memset(conv_state + n * width, 0, 4 * count);

    /* The inputs are the conv_state, and then the rows. */
#define INPUT(place) ((place) < kept ? conv_state + (place) * width : x + ((place) - kept) * width)
    for (int64_t row = 0; row < rows; row++)
        for (int64_t n = 0; n < count; n += LANES) {
            Floats sum = splat(0);
            for (int64_t tap = 0; tap <= kept; tap++) {
                Floats weight = load_upto(args->weight + tap * width + first + n, count - n, 0);
                sum = fused(load_upto(INPUT(row + tap) + n, count - n, 0), weight, sum);
            }
            store_upto(out + row * width + n, count - n, sum * sigmoid(sum));
        }
    for (int64_t n = 0; n < kept; n++) memcpy(conv_state + n * width, INPUT(rows + n), 4 * count);
#undef INPUT
}

static void causal_conv(ThreadPool *pool, const void *arguments, int64_t rows) {
    const CausalConv *args = arguments;
    int64_t count = count_sequences(pool, &args->sequences, args->out, rows, args->width);
    pool_run(pool, convolve_columns, args, count * divide_up(args->width, CONV_COLUMNS));
}

typedef struct {
    float *out;
    const float *qkv, *gates, *A_log, *dt_bias;
    float *state;
    Sequences sequences;
    int64_t key_heads, value_heads, key_dim, value_dim;
} DeltaRule;

INLINE void scale_to_length(float *out, const float *x, int64_t size, float length) {
    Floats squares = splat(0);
    for (int64_t n = 0; n < size; n += LANES) {
        Floats value = load_upto(x + n, size - n, 0);
        squares = fused(value, value, squares);
    }
    const float scale = length / sqrtf(lane_sum(squares) + 1e-6f);
    for (int64_t n = 0; n < size; n += LANES)
        store_upto(out + n, size - n, load_upto(x + n, size - n, 0) * scale);
}

typedef struct {
    const float *query, *key, *value;
    float *state, *out;
    float decay, beta;
    int64_t key_dim, value_dim;
} DeltaStep;

/* Several vectors at once hide the latency of their sums. */
#define DELTA_VECTORS 4

/* The columns of a head's state are independent. This takes `count` of them, from `first` on. */
INLINE void step_columns(DeltaStep step, int64_t first, int64_t count, int vectors) {
    Floats changes[DELTA_VECTORS] = {0}, results[DELTA_VECTORS] = {0};
    for (int64_t n = 0; n < step.key_dim; n++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            Floats old = load_upto(step.state + n * step.value_dim + first + v * LANES, count, 0);
            changes[v] = fused(old, splat(step.key[n]), changes[v]);
        }
    UNROLLED for (int v = 0; v < vectors; v++) {
        Floats value = load_upto(step.value + first + v * LANES, count, 0);
        changes[v] = (value - changes[v] * step.decay) * step.beta;
    }
    for (int64_t n = 0; n < step.key_dim; n++) {
        const Floats key = splat(step.key[n]), query = splat(step.query[n]);
        UNROLLED for (int v = 0; v < vectors; v++) {
            float *place = step.state + n * step.value_dim + first + v * LANES;
            Floats updated = fused(changes[v], key, load_upto(place, count, 0) * step.decay);
            store_upto(place, count, updated);
            results[v] = fused(updated, query, results[v]);
        }
    }
    UNROLLED for (int v = 0; v < vectors; v++)
        store_upto(step.out + first + v * LANES, count, results[v]);
}

static void delta_head(const void *arguments, int64_t index, Worker *worker) {
    const DeltaRule *args = arguments;
    const Sequences *all = &args->sequences;
    const int64_t heads = args->value_heads, key_dim = args->key_dim, value_dim = args->value_dim;
    const int64_t sequence = index / heads, head = index % heads;
    const int64_t keys = args->key_heads * key_dim, own_key = head / (heads / args->key_heads) * key_dim;
    float *query = worker_scratch(worker, 8 * key_dim);
    if (!query) return;
    float *key = query + key_dim;
    DeltaStep step = {.query = query, .key = key, .key_dim = key_dim, .value_dim = value_dim};
    step.state = args->state + (all->state_indices[sequence] * heads + head) * key_dim * value_dim;
    if (begins_now(all, sequence)) memset(step.state, 0, 4 * key_dim * value_dim);

    for (int64_t row = all->query_start_loc[sequence]; row < all->query_start_loc[sequence + 1]; row++) {
        const float *qkv = args->qkv + row * (2 * keys + heads * value_dim);
        const float *gates = args->gates + row * 2 * heads + head;
        scale_to_length(query, qkv + own_key, key_dim, 1 / sqrtf(key_dim));
        scale_to_length(key, qkv + keys + own_key, key_dim, 1);
        const float raw = gates[heads] + args->dt_bias[head];
        step.decay = expf(-expf(args->A_log[head]) * (raw > 20 ? raw : log1pf(expf(raw))));
        step.beta = 1 / (1 + expf(-gates[0]));
        step.value = qkv + 2 * keys + head * value_dim;
        step.out = args->out + (row * heads + head) * value_dim;
        int64_t n = 0;
        for (; n + DELTA_VECTORS * LANES <= value_dim; n += DELTA_VECTORS * LANES)
            step_columns(step, n, DELTA_VECTORS * LANES, DELTA_VECTORS);
        for (; n < value_dim; n += LANES) step_columns(step, n, value_dim - n, 1);
    }
}

static void delta_rule(ThreadPool *pool, const void *arguments, int64_t rows) {
    const DeltaRule *args = arguments;
    int64_t width = args->value_heads * args->value_dim;
    int64_t count = count_sequences(pool, &args->sequences, args->out, rows, width);
    pool_run(pool, delta_head, args, count * args->value_heads);
}
