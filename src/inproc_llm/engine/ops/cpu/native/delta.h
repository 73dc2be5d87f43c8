/* Gated DeltaNet, as reference/delta.py defines it. A prompt takes the same steps as decoding, a
 * token at a time, and so do drafts and their replay. So neither chunks nor drafts change a bit. */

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
    const DraftCounts drafts = drafts_of(all, sequence);
    for (int64_t n = 0; drafts.accepted && n < kept; n++) {
        const int64_t place = n + drafts.accepted;
        const float *input = place < kept ? conv_state + place * width
                                          : logged_row(all, sequence, place - kept) + first;
        memcpy(conv_state + n * width, input, 4 * count);
    }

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
    for (int64_t n = 0; n < kept; n++)
        memcpy(conv_state + n * width, INPUT(rows - drafts.drafted + n), 4 * count);
#undef INPUT
}

static void causal_conv(ThreadPool *pool, const void *arguments, int64_t rows) {
    const CausalConv *args = arguments;
    int64_t count = count_sequences(pool, &args->sequences, rows);
    zero_padding(&args->sequences, count, args->out, rows, args->width);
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
    const float *query, *key, *value, *old_state;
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
            Floats old = load_upto(step.old_state + n * step.value_dim + first + v * LANES, count, 0);
            changes[v] = fused(old, splat(step.key[n]), changes[v]);
        }
    UNROLLED for (int v = 0; v < vectors; v++) {
        Floats value = load_upto(step.value + first + v * LANES, count, 0);
        changes[v] = (value - changes[v] * step.decay) * step.beta;
    }
    for (int64_t n = 0; n < step.key_dim; n++) {
        const Floats key = splat(step.key[n]), query = splat(step.query[n]);
        UNROLLED for (int v = 0; v < vectors; v++) {
            const int64_t place = n * step.value_dim + first + v * LANES;
            Floats old = load_upto(step.old_state + place, count, 0);
            Floats updated = fused(changes[v], key, old * step.decay);
            store_upto(step.state + place, count, updated);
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
    const int64_t size = key_dim * value_dim, first_row = all->query_start_loc[sequence];
    const int64_t rows = rows_of(all, sequence);
    const DraftCounts drafts = drafts_of(all, sequence);
    float *draft_state = worker_scratch(worker, 4 * (size + 2 * key_dim + value_dim));
    if (!draft_state) return;
    float *query = draft_state + size, *key = query + key_dim, *unused_out = key + key_dim;
    DeltaStep step = {.key = key, .key_dim = key_dim, .value_dim = value_dim};
    step.state = args->state + (all->state_indices[sequence] * heads + head) * size;
    if (begins_now(all, sequence)) memset(step.state, 0, 4 * size);

    /* The negative offsets are the accepted rows of the log, whose results nobody needs. */
    for (int64_t offset = -drafts.accepted; offset < rows; offset++) {
        const float *kv, *gates;
        if (offset < 0) {
            gates = logged_row(all, sequence, drafts.accepted + offset + 1) - 2 * heads;
            kv = gates - heads * value_dim - keys;
            step.query = key, step.out = unused_out;
        } else {
            const int64_t row = first_row + offset;
            const float *qkv = args->qkv + row * (2 * keys + heads * value_dim);
            gates = args->gates + row * 2 * heads, kv = qkv + keys;
            scale_to_length(query, qkv + own_key, key_dim, 1 / sqrtf(key_dim));
            step.query = query, step.out = args->out + (row * heads + head) * value_dim;
        }
        step.old_state = step.state;
        if (offset == rows - drafts.drafted) step.state = draft_state;
        scale_to_length(key, kv + own_key, key_dim, 1);
        const float raw = gates[heads + head] + args->dt_bias[head];
        step.decay = expf(-expf(args->A_log[head]) * (raw > 20 ? raw : log1pf(expf(raw))));
        step.beta = 1 / (1 + expf(-gates[head]));
        step.value = kv + keys + head * value_dim;
        int64_t n = 0;
        for (; n + DELTA_VECTORS * LANES <= value_dim; n += DELTA_VECTORS * LANES)
            step_columns(step, n, DELTA_VECTORS * LANES, DELTA_VECTORS);
        for (; n < value_dim; n += LANES) step_columns(step, n, value_dim - n, 1);
    }
}

static void delta_rule(ThreadPool *pool, const void *arguments, int64_t rows) {
    const DeltaRule *args = arguments;
    int64_t count = count_sequences(pool, &args->sequences, rows);
    zero_padding(&args->sequences, count, args->out, rows, args->value_heads * args->value_dim);
    pool_run(pool, delta_head, args, count * args->value_heads);
}
