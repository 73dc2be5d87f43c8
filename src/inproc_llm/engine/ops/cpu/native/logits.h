/* Penalties and masks before sampling, and logprobs after it, as reference/sampling.py defines. */

typedef struct {
    float *out;
    const float *logits;
    const SampleRow *settings;
    int64_t width;
    Table table, token_state, masks;
    const int32_t *mask_rows;
} EditLogits;

INLINE Floats penalized(Floats logit, Ints state, Floats bias, const SampleRow *settings, int may_stop) {
    const Ints count = state / ONE_COUNT;
    const float repetition = settings->repetition_penalty;
    const Floats repeated = choose(logit < 0, logit * repetition, logit / repetition);
    const Floats frequency = settings->frequency_penalty * __builtin_convertvector(count, Floats);
    logit = choose((count | (state & IN_PROMPT)) != 0, repeated, logit);
    logit += choose(count != 0, bias - (settings->presence_penalty + frequency), bias);
    return may_stop ? logit : choose((state & IS_STOP_TOKEN) != 0, splat(-INFINITY), logit);
}

/* Returns whether the row's slot and draft are in range. */
static int apply_penalties(const EditLogits *args, int64_t row) {
    const SampleRow *settings = args->settings + row;
    const int64_t width = args->width, slot = settings->slot;
    const float *logits = args->logits + row * width;
    float *out = args->out + row * width;
    const int32_t *state = table_row(&args->table, slot), *counts = table_row(&args->token_state, 2 * slot);
    const float *biases = (const float *)table_row(&args->token_state, 2 * slot + 1);
    if (!state || !biases || !within(0, settings->draft_index, MAX_DRAFT)) return 0;
    const int has_bias = settings->flags & HAS_BIAS;
    const int may_stop = settings->position >= settings->min_length || args->mask_rows[2 * row + 1];
    for (int64_t n = 0; n < width; n += LANES) {
        const Ints own = (Ints)load_upto((const float *)counts + n, width - n, 0);
        const Floats logit = load_upto(logits + n, width - n, 0);
        const Floats bias = has_bias ? load_upto(biases + n, width - n, 0) : splat(0);
        store_upto(out + n, width - n, penalized(logit, own, bias, settings, may_stop));
    }
    /* The counts do not yet include the draft tokens before this row. */
    const int32_t *draft = state + DRAFT;
    for (int64_t n = 0; n < settings->draft_index; n++) {
        const int32_t token = draft[n];
        if (!within(token, 1, width)) return 0;
        int32_t own = counts[token];
        for (int64_t other = 0; other <= n; other++) own += ONE_COUNT * (draft[other] == token);
        const Floats bias = splat(has_bias ? biases[token] : 0);
        out[token] = penalized(splat(logits[token]), (Ints){0} + own, bias, settings, may_stop)[0];
    }
    return 1;
}

static void edit_row(const void *arguments, int64_t row, Worker *worker) {
    const EditLogits *args = arguments;
    const int64_t width = args->width;
    float *out = memcpy(args->out + row * width, args->logits + row * width, 4 * width);
    if (args->token_state.data && args->settings[row].flags & HAS_COUNTS && !apply_penalties(args, row))
        return worker_fail(worker, FAULT_INDEX);
    if (args->mask_rows[2 * row] < 0) return;
    const uint32_t *mask = (const uint32_t *)table_row(&args->masks, args->mask_rows[2 * row]);
    if (!mask) return worker_fail(worker, FAULT_INDEX);
    for (int64_t n = 0; n < width; n += LANES) {
        Words bits = (Words){0} + (mask[n / 32] >> n % 32);
        Ints allowed = (bits >> (Words)lane_numbers() & 1) != 0;
        store_upto(out + n, width - n,
                   choose(allowed, load_upto(out + n, width - n, 0), splat(-INFINITY)));
    }
}

static void edit_logits(ThreadPool *pool, const void *arguments, int64_t rows) {
    each_row(pool, edit_row, arguments, rows, ((const EditLogits *)arguments)->width);
}

typedef struct {
    int32_t *ids;
    float *values;
    const float *logits, *scores, *floors; /* The last two may be NULL. */
    const int32_t *tokens;
    const SampleRow *settings;
    int64_t width, max_entries;
} Logprobs;

/* How the logits of a row become its distribution. */
typedef struct {
    float best, temperature, floor, min_p;
} Filters;

/* A log-weight for each logit, which is minus infinity for a token that is filtered out. */
INLINE Floats log_weights(Floats logits, Filters filters) {
    Floats scaled = (logits - filters.best) / filters.temperature;
    Ints dropped = logits < filters.floor;
    if (filters.min_p > 0) dropped |= exponential(scaled) < filters.min_p;
    return choose(dropped, splat(-INFINITY), scaled);
}

static void logprobs_row(const void *arguments, int64_t row, Worker *worker) {
    const Logprobs *args = arguments;
    const SampleRow *settings = args->settings + row;
    if (settings->num_logprobs < 0 || args->tokens[row] < 0) return;
    const int64_t width = args->width;
    const int64_t top = lesser(settings->num_logprobs, args->max_entries - 1);
    if (args->tokens[row] >= width || top > width) return worker_fail(worker, FAULT_INDEX);
    const int processed = settings->flags & PROCESSED_LOGPROBS;
    const float *logits = (processed && args->scores ? args->scores : args->logits) + row * width;
    int32_t *ids = args->ids + row * args->max_entries, *ranked = ids + 1;
    ids[0] = args->tokens[row];
    for (int64_t token = 0; top && token < width; token++) {
        if (token >= top && !(logits[token] > logits[ranked[top - 1]])) continue;
        int64_t place = lesser(token, top - 1);
        for (; place && logits[token] > logits[ranked[place - 1]]; place--)
            ranked[place] = ranked[place - 1];
        ranked[place] = token;
    }
    int32_t largest = place_of_largest(logits, width);
    Filters filters = {largest < 0 ? NAN : logits[largest], 1, -INFINITY, 0};
    if (processed && args->floors && settings->temperature > 0)
        filters = (Filters){filters.best, settings->temperature, args->floors[row], settings->min_p};
    /* The sum is taken in blocks, so that the long tail is not lost beside the likeliest token. */
    double total = 0;
    for (int64_t block = 0; block < width; block += 32 * LANES) {
        Floats sum = splat(0);
        for (int64_t n = block; n < lesser(block + 32 * LANES, width); n += LANES)
            sum += exponential(log_weights(load_upto(logits + n, width - n, -INFINITY), filters));
        total += lane_sum(sum);
    }
    const float log_total = log(total);
    for (int64_t n = 0; n <= top; n++) {
        const float value = log_weights(splat(logits[ids[n]]), filters)[0] - log_total;
        args->values[row * args->max_entries + n] = value;
        if (n && value == -INFINITY) ids[n] = 0;
    }
}

static void logprobs(ThreadPool *pool, const void *arguments, int64_t rows) {
    each_row(pool, logprobs_row, arguments, rows, ((const Logprobs *)arguments)->width);
}
