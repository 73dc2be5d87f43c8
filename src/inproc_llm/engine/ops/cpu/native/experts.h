/* A mixture of experts. The rows are sorted by expert, so that each chosen expert's weights are
 * read once and no other's at all. A row's results are added in the order of its choices. */

typedef struct {
    float *out;
    const float *x, *logits;
    Matrix gate_up, down;
    int64_t count, top_k, renormalize;
    double limit, alpha;
} FusedMoe;

typedef struct {
    int32_t expert, place; /* The place is among all choices, sorted by expert. */
    float weight;
} Choice;

/* One expert's places. */
typedef struct {
    int32_t expert, first, rows;
} Share;

typedef struct {
    const FusedMoe *args;
    Choice *choices;  /* [row][rank] */
    int32_t *row_at;  /* The row of each place. */
    Share *shares;
    char *packed;     /* Each place's input to the current product, */
    float *products;  /* and its result. */
    const Matrix *stack;
    int64_t outputs;  /* Of one expert in the stack. */
} MixJob;

static void route_row(const void *argument, int64_t row, Worker *worker) {
    const MixJob *job = argument;
    const int64_t count = job->args->count, top_k = job->args->top_k;
    const float *logits = job->args->logits + row * count;
    Choice *best = job->choices + row * top_k;
    for (int64_t expert = 0; expert < count; expert++) {
        if (expert >= top_k && !(logits[expert] > logits[best[top_k - 1].expert])) continue;
        int64_t rank = lesser(expert, top_k - 1);
        for (; rank && logits[expert] > logits[best[rank - 1].expert]; rank--)
            best[rank] = best[rank - 1];
        best[rank].expert = expert;
    }
    const float top = logits[best[0].expert];
    float total = 0;
    for (int64_t rank = 0; rank < top_k; rank++)
        total += best[rank].weight = expf(logits[best[rank].expert] - top);
    if (!job->args->renormalize) {
        total = 0;
        for (int64_t expert = 0; expert < count; expert++) total += expf(logits[expert] - top);
    }
    for (int64_t rank = 0; rank < top_k; rank++) best[rank].weight /= total;
}

/* Gives each choice its place, and returns how many experts have a share. */
static int64_t sort_choices(const MixJob *job, int64_t choices) {
    const int64_t count = job->args->count;
    Share *shares = job->shares;
    for (int64_t expert = 0; expert < count; expert++) shares[expert] = (Share){expert, 0, 0};
    for (int64_t n = 0; n < choices; n++) job->choices[n].place = shares[job->choices[n].expert].rows++;
    for (int64_t expert = 1; expert < count; expert++)
        shares[expert].first = shares[expert - 1].first + shares[expert - 1].rows;
    for (int64_t n = 0; n < choices; n++) {
        job->choices[n].place += shares[job->choices[n].expert].first;
        job->row_at[job->choices[n].place] = n / job->args->top_k;
    }
    int64_t used = 0;
    for (int64_t expert = 0; expert < count; expert++)
        if (shares[expert].rows) shares[used++] = shares[expert];
    return used;
}

INLINE char *packed_share(const MixJob *job, Share share) {
    return job->packed + share.first * packed_row_bytes(job->stack);
}

static void pack_share(const void *argument, int64_t index, Worker *worker) {
    const MixJob *job = argument;
    const Share share = job->shares[index];
    for (int64_t row = 0; row < share.rows; row++) {
        const float *x = job->args->x + job->row_at[share.first + row] * job->stack->inputs;
        pack_input(job->stack, packed_share(job, share), share.rows, row, x);
    }
}

static void activate_share(const void *argument, int64_t index, Worker *worker) {
    const MixJob *job = argument;
    const Share share = job->shares[index];
    const int64_t width = job->stack->inputs;
    const float limit = job->args->limit, alpha = job->args->alpha;
    for (int64_t row = 0; row < share.rows; row++) {
        float *gates = job->products + (share.first + row) * 2 * width;
        for (int64_t n = 0; n < width; n += LANES) {
            Floats gate = load_upto(gates + n, width - n, 0);
            Floats up = load_upto(gates + width + n, width - n, 0);
            if (limit) {
                gate = -maximum(splat(-limit), -gate);
                up = 1.0f - maximum(splat(-limit), -maximum(splat(-limit), up));
            }
            store_upto(gates + n, width - n, gate * sigmoid(limit ? gate * alpha : gate) * up);
        }
        pack_input(job->stack, packed_share(job, share), share.rows, row, gates);
    }
}

static void multiply_share(const void *argument, int64_t index, Worker *worker) {
    const MixJob *job = argument;
    const int64_t panels = divide_up(job->outputs, PANEL);
    const Share share = job->shares[index / panels];
    Matrix own = from_panel(job->stack, share.expert * (job->stack->outputs / job->args->count / PANEL));
    own.outputs = job->outputs;
    float *out = job->products + share.first * job->outputs;
    multiply_panel(&own, index % panels, packed_share(job, share), share.rows, out, worker);
}

static void combine_row(const void *argument, int64_t row, Worker *worker) {
    const MixJob *job = argument;
    const int64_t width = job->outputs, top_k = job->args->top_k;
    const Choice *choices = job->choices + row * top_k;
    for (int64_t n = 0; n < width; n += LANES) {
        Floats sum = splat(0);
        for (int64_t rank = 0; rank < top_k; rank++) {
            Floats result = load_upto(job->products + choices[rank].place * width + n, width - n, 0);
            sum = fused(result, splat(choices[rank].weight), sum);
        }
        store_upto(job->args->out + row * width + n, width - n, sum);
    }
}

static void fused_moe(ThreadPool *pool, const void *arguments, int64_t rows) {
    const FusedMoe *args = arguments;
    const int64_t hidden = args->gate_up.inputs, inner = args->down.inputs;
    const int64_t choices = rows * args->top_k;
    const int64_t row_bytes = greater(packed_row_bytes(&args->gate_up), packed_row_bytes(&args->down));
    const int64_t packed_bytes = round_up(choices * row_bytes, 64);
    const int64_t products = choices * greater(2 * inner, hidden);
    MixJob job = {.args = args, .stack = &args->gate_up, .outputs = 2 * inner};
    job.packed = pool_scratch(pool, packed_bytes + 4 * products + choices * (sizeof(Choice) + 4) +
                                        args->count * sizeof(Share));
    if (!job.packed) return;
    job.products = (float *)(job.packed + packed_bytes);
    job.choices = (Choice *)(job.products + products);
    job.row_at = (int32_t *)(job.choices + choices);
    job.shares = (Share *)(job.row_at + choices);

    each_row(pool, route_row, &job, rows, LANES * args->count);
    const int64_t used = sort_choices(&job, choices);
    pool_run(pool, pack_share, &job, used);
    pool_run(pool, multiply_share, &job, used * divide_up(job.outputs, PANEL));
    job.stack = &args->down;
    job.outputs = hidden;
    pool_run(pool, activate_share, &job, used);
    pool_run(pool, multiply_share, &job, used * divide_up(job.outputs, PANEL));
    each_row(pool, combine_row, &job, rows, args->top_k * hidden);
}
