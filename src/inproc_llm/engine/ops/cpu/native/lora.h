/* Adds each row's adapter to a layer's outputs. types.py has the layout of the slots.
 *
 * The rows of a slot go in tiles. A first set of tasks multiplies them by A, a few ranks at a time,
 * and a second multiplies the results by B, a span of outputs at a time. */

#define LORA_PARTS 3
#define LORA_ROWS 4
/* The sums that a row keeps in registers: ranks of A, or vectors of B's outputs. */
#define LORA_SUMS (LANES == 16 ? 4 : 2)
#define LORA_TASK_ROWS (4 * LORA_ROWS)
#define LORA_TASK_RANKS 8
#define LORA_TASK_OUTPUTS 1024

typedef struct {
    int32_t rank;
    float scale;
    int32_t a, b, vectors;
} LoraEntry;

typedef struct {
    float *y;
    const float *x;
    const char *weights;
    const float *vectors;
    const LoraEntry *table;
    const int32_t *starts, *rows;
    int64_t format, slots, weights_length, vectors_length, table_parts, max_rank, max_rows;
    int64_t first_part, inputs, parts, widths[LORA_PARTS];
} LoraAdd;

/* Some rows of one slot, and some of the ranks or outputs of one part. */
typedef struct {
    const LoraEntry *entry;
    int32_t slot, part, first_row, rows, begin, end;
} LoraTask;

typedef struct {
    const LoraAdd *args;
    int64_t outputs, part_starts[LORA_PARTS];
    float *shrunk; /* [listed row][part][max_rank] */
    LoraTask *tasks;
} LoraJob;

/* LANES weights as floats, with zeros from `count` on. */
INLINE Floats load_plain(Format format, const char *values, int64_t place, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) {
        const char *from = values + place * value_bytes(format);
        if (format == FLOAT16) return widen(format, from, 0, 0);
        if (format == FLOAT32) return load(from);
#if LANES == 16
        return (Floats)((Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from)) << 16);
#elif LANES == 8
        return (Floats)((Words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from)) << 16);
#endif
    }
    float lanes[LANES];
    for (int lane = 0; lane < LANES; lane++)
        lanes[lane] = lane < count ? read_value(format, values, place + lane) : 0;
    return load(lanes);
}

INLINE const char *lora_matrix(const LoraAdd *args, const LoraTask *task, int64_t offset) {
    return args->weights + (task->slot * args->weights_length + offset) * value_bytes(args->format);
}

INLINE float *shrunk_row(const LoraJob *job, int64_t listed, int64_t part) {
    return job->shrunk + (listed * job->args->parts + part) * job->args->max_rank;
}

INLINE void shrink_inputs(Format format, int rows, Floats *sums, const float *const *x,
                          const char *const *a, int64_t input, int64_t count) {
    Floats weights[LORA_SUMS];
    UNROLLED for (int n = 0; n < LORA_SUMS; n++) weights[n] = load_plain(format, a[n], input, count);
    UNROLLED for (int row = 0; row < rows; row++) {
        const Floats values = load_upto(x[row] + input, count, 0);
        UNROLLED for (int n = 0; n < LORA_SUMS; n++)
            sums[row * LORA_SUMS + n] = fused(weights[n], values, sums[row * LORA_SUMS + n]);
    }
}

INLINE void shrink_tile(Format format, const LoraJob *job, const LoraTask *task, int64_t listed,
                        int rows) {
    const LoraAdd *args = job->args;
    const int64_t inputs = args->inputs, row_bytes = inputs * value_bytes(format);
    const float *x[LORA_ROWS];
    UNROLLED for (int row = 0; row < rows; row++) x[row] = args->x + args->rows[listed + row] * inputs;
    const char *matrix = lora_matrix(args, task, task->entry->a);
    for (int64_t rank = task->begin; rank < task->end; rank += LORA_SUMS) {
        const char *a[LORA_SUMS]; /* Past the last rank, that one is computed again and dropped. */
        UNROLLED for (int n = 0; n < LORA_SUMS; n++)
            a[n] = matrix + lesser(rank + n, task->end - 1) * row_bytes;
        Floats sums[LORA_ROWS * LORA_SUMS];
        UNROLLED for (int n = 0; n < rows * LORA_SUMS; n++) sums[n] = splat(0);
        uintptr_t ahead = (uintptr_t)a[0] + LORA_SUMS * row_bytes;
        int64_t input = 0;
        for (; input + LANES <= inputs; input += LANES) {
            const int64_t bytes = LORA_SUMS * LANES * value_bytes(format);
            UNROLLED for (int line = 0; line < bytes; line += 64)
                __builtin_prefetch((const void *)(ahead + line));
            ahead += bytes;
            shrink_inputs(format, rows, sums, x, a, input, LANES);
        }
        if (input < inputs) shrink_inputs(format, rows, sums, x, a, input, inputs - input);
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int n = 0; n < LORA_SUMS; n++)
                if (rank + n < task->end)
                    shrunk_row(job, listed + row, task->part)[rank + n] =
                        task->entry->scale * lane_sum(sums[row * LORA_SUMS + n]);
    }
}

/* Up to `vectors * LANES` outputs, of which `count` exist. */
INLINE void expand_outputs(Format format, const LoraJob *job, const LoraTask *task, int64_t listed,
                           int rows, int vectors, int64_t output, int64_t count) {
    const LoraAdd *args = job->args;
    const LoraEntry *entry = task->entry;
    const int64_t width = args->widths[task->part], stride = args->parts * args->max_rank;
    const char *b = lora_matrix(args, task, entry->b + output);
    const float *shrunk = shrunk_row(job, listed, task->part);
    Floats sums[LORA_ROWS * LORA_SUMS];
    UNROLLED for (int n = 0; n < rows * vectors; n++) sums[n] = splat(0);
    for (int64_t rank = 0; rank < entry->rank; rank++, b += width * value_bytes(format)) {
        UNROLLED for (int line = 0; line < vectors * LANES * value_bytes(format); line += 64)
            __builtin_prefetch((const void *)((uintptr_t)b + 256 + line));
        UNROLLED for (int v = 0; v < vectors; v++) {
            const Floats weights = load_plain(format, b, v * LANES, count - v * LANES);
            UNROLLED for (int row = 0; row < rows; row++)
                sums[row * vectors + v] =
                    fused(weights, splat(shrunk[row * stride + rank]), sums[row * vectors + v]);
        }
    }
    float *first = args->y + job->part_starts[task->part] + output;
    const float *own_vectors = args->vectors + task->slot * args->vectors_length;
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            const int64_t left = count - v * LANES;
            float *y = first + args->rows[listed + row] * job->outputs + v * LANES;
            Floats total = load_upto(y, left, 0) + sums[row * vectors + v];
            if (entry->vectors >= 0) {
                const float *gains = own_vectors + entry->vectors + output + v * LANES;
                total = fused(total, load_upto(gains, left, 0), load_upto(gains + width, left, 0));
            }
            store_upto(y, left, total);
        }
}

INLINE void expand_tile(Format format, const LoraJob *job, const LoraTask *task, int64_t listed,
                        int rows) {
    const int64_t span = LORA_SUMS * LANES;
    int64_t output = task->begin;
    for (; output + span <= task->end; output += span)
        expand_outputs(format, job, task, listed, rows, LORA_SUMS, output, span);
    for (; output < task->end; output += LANES)
        expand_outputs(format, job, task, listed, rows, 1, output, task->end - output);
}

/* Calls `tile` on all the rows of a task, with their number as a constant. */
#define EACH_LORA_TILE(format, tile, job, task) \
    for (int64_t row = task->first_row, end = row + task->rows; row < end;) { \
        const int64_t left = end - row; \
        if (left >= LORA_ROWS) tile(format, job, task, row, LORA_ROWS), row += LORA_ROWS; \
        else if (left >= 2) tile(format, job, task, row, 2), row += 2; \
        else tile(format, job, task, row, 1), row += 1; \
    }

static void shrink_task(const void *argument, int64_t index, Worker *worker) {
    const LoraJob *job = argument;
    const LoraTask *task = job->tasks + index;
    WITH_CONSTANT_FORMAT(job->args->format, EACH_LORA_TILE, shrink_tile, job, task)
}

static void expand_task(const void *argument, int64_t index, Worker *worker) {
    const LoraJob *job = argument;
    const LoraTask *task = job->tasks + index;
    WITH_CONSTANT_FORMAT(job->args->format, EACH_LORA_TILE, expand_tile, job, task)
}

INLINE const LoraEntry *lora_entry(const LoraAdd *args, int64_t slot, int64_t part) {
    return args->table + slot * args->table_parts + args->first_part + part;
}

/* Counts the tasks of one of the two products, and lists them if there is a `list`. */
static int64_t list_lora_tasks(const LoraAdd *args, int expands, LoraTask *list) {
    const int64_t step = expands ? LORA_TASK_OUTPUTS : LORA_TASK_RANKS;
    int64_t count = 0;
    for (int64_t slot = 0; slot < args->slots; slot++)
        for (int64_t row = args->starts[slot]; row < args->starts[slot + 1]; row += LORA_TASK_ROWS)
            for (int64_t part = 0; part < args->parts; part++) {
                const LoraEntry *entry = lora_entry(args, slot, part);
                const int64_t size = expands && entry->rank ? args->widths[part] : entry->rank;
                const int64_t rows = lesser(LORA_TASK_ROWS, args->starts[slot + 1] - row);
                for (int64_t begin = 0; begin < size; begin += step, count++) {
                    const int64_t end = lesser(begin + step, size);
                    if (list) list[count] = (LoraTask){entry, slot, part, row, rows, begin, end};
                }
            }
    return count;
}

static int lora_entry_is_valid(const LoraAdd *args, const LoraEntry *entry, int64_t width) {
    const int64_t rank = entry->rank;
    return !rank || (rank > 0 && rank <= args->max_rank && entry->a >= 0 && entry->b >= 0 &&
                     entry->a + rank * args->inputs <= args->weights_length &&
                     entry->b + rank * width <= args->weights_length &&
                     (entry->vectors < 0 || entry->vectors + 2 * width <= args->vectors_length));
}

static int lora_step_is_valid(const LoraAdd *args, int64_t rows) {
    if (args->starts[0] || args->starts[args->slots] > args->max_rows) return 0;
    for (int64_t slot = 0; slot < args->slots; slot++) {
        const int64_t count = (int64_t)args->starts[slot + 1] - args->starts[slot];
        if (count < 0) return 0;
        for (int64_t part = 0; count && part < args->parts; part++)
            if (!lora_entry_is_valid(args, lora_entry(args, slot, part), args->widths[part])) return 0;
    }
    for (int64_t listed = 0; listed < args->starts[args->slots]; listed++)
        if (args->rows[listed] < 0 || args->rows[listed] >= rows) return 0;
    return 1;
}

static void lora_add(ThreadPool *pool, const void *arguments, int64_t rows) {
    const LoraAdd *args = arguments;
    if (!lora_step_is_valid(args, rows)) return worker_fail(pool_caller(pool), FAULT_INDEX);
    const int64_t shrinks = list_lora_tasks(args, 0, NULL), expands = list_lora_tasks(args, 1, NULL);
    if (!shrinks) return;
    const int64_t task_bytes = round_up(greater(shrinks, expands) * sizeof(LoraTask), 64);
    const int64_t shrunk = args->starts[args->slots] * args->parts * args->max_rank;
    char *scratch = pool_scratch(pool, task_bytes + shrunk * sizeof(float));
    if (!scratch) return;
    LoraJob job = {.args = args, .tasks = (void *)scratch, .shrunk = (void *)(scratch + task_bytes)};
    for (int64_t part = 0; part < args->parts; part++) {
        job.part_starts[part] = job.outputs;
        job.outputs += args->widths[part];
    }
    pool_run(pool, shrink_task, &job, list_lora_tasks(args, 0, job.tasks));
    pool_run(pool, expand_task, &job, list_lora_tasks(args, 1, job.tasks));
}
