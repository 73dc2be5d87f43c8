/* The operations of trained drafting heads, as reference/heads.py defines them. */

typedef struct {
    float *out;
    const float *x;
    int64_t out_width, first_column, width;
} CopyColumns;

static void copy_columns_row(const void *arguments, int64_t row, Worker *worker) {
    const CopyColumns *args = arguments;
    float *out = args->out + row * args->out_width + args->first_column;
    memcpy(out, args->x + row * args->width, 4 * args->width);
}

static void copy_columns(ThreadPool *pool, const void *arguments, int64_t rows) {
    each_row(pool, copy_columns_row, arguments, rows, ((const CopyColumns *)arguments)->width);
}

typedef struct {
    float *out;
    const float *logits, *bias; /* The bias and the columns may be NULL. */
    const int32_t *columns;
    int64_t width, vocab_size;
} SpreadLogits;

static void spread_logits_row(const void *arguments, int64_t row, Worker *worker) {
    const SpreadLogits *args = arguments;
    const int64_t first = row * args->width;
    float *out = args->out + row * args->vocab_size;
    for (int64_t token = 0; token < args->vocab_size; token++) {
        const int64_t column = args->columns ? args->columns[token] : token;
        if (column >= args->width) return worker_fail(worker, FAULT_INDEX);
        if (column < 0)
            out[token] = -INFINITY;
        else
            out[token] = args->logits[first + column] + (args->bias ? args->bias[first + column] : 0);
    }
}

static void spread_logits(ThreadPool *pool, const void *arguments, int64_t rows) {
    const int64_t vocab_size = ((const SpreadLogits *)arguments)->vocab_size;
    each_row(pool, spread_logits_row, arguments, rows, 4 * vocab_size);
}

typedef struct {
    const int32_t *data;
    int64_t size;
} Integers;

/* Writes a run of positions and their slots. Returns whether the page table is long enough. */
static int place_rows(const Table *table, const int32_t *state, int64_t first, int64_t count,
                      int32_t *positions, int32_t *slot_mapping) {
    if (!within(first, count, (table->columns - PAGE_TABLE) * SIDE)) return 0;
    for (int64_t n = 0; n < count; n++) {
        positions[n] = first + n;
        slot_mapping[n] = (int64_t)state[PAGE_TABLE + (first + n) / SIDE] * SIDE + (first + n) % SIDE;
    }
    return 1;
}

typedef struct {
    int32_t *next_ids, *positions, *slot_mapping;
    const int32_t *prompt_ids;
    Integers verified;
    Schedule schedule;
    Table table;
    int32_t *ends;
} PrepareContext;

static void prepare_context(ThreadPool *pool, const void *arguments, int64_t rows) {
    const PrepareContext *args = arguments;
    memset(args->next_ids, 0, 4 * rows);
    memset(args->positions, 0, 4 * rows);
    memset(args->slot_mapping, 0, 4 * rows);
    ScheduledSeq seq;
    for (int64_t index = 0; (seq = scheduled(&args->schedule, index)).num_tokens; index++) {
        const int32_t *state = table_row(&args->table, seq.slot);
        if (!state || !within(seq.first_token, seq.num_tokens, rows) ||
            !within(seq.first_logits, seq.num_logits, args->verified.size) ||
            seq.num_logits > seq.num_tokens)
            return fail_index(pool);
        const int32_t *following = args->prompt_ids + seq.first_token + 1;
        int64_t count = seq.num_tokens - 1, first = seq.start;
        if (seq.start < 0) {
            following = args->verified.data + seq.first_logits;
            for (count = 0; count + 1 < seq.num_logits && following[count + 1] != REJECTED;) count++;
            first = ((const SampleRow *)state)->position - count - 2;
        }
        memcpy(args->next_ids + seq.first_token, following, 4 * count);
        args->ends[seq.slot] = seq.first_token + count;
        args->next_ids[seq.first_token + count] = state[LAST_TOKEN];
        if (!place_rows(&args->table, state, first, seq.num_tokens, args->positions + seq.first_token,
                        args->slot_mapping + seq.first_token))
            return fail_index(pool);
    }
}

INLINE int64_t count_used(Integers slots) {
    int64_t count = 0;
    while (count < slots.size && slots.data[count]) count++;
    return count;
}

/* A drafting sequence's row of the table, or NULL if its slot or its draft is out of range. */
INLINE const int32_t *drafting_row(const Table *table, int64_t slot) {
    const int32_t *state = table_row(table, slot);
    return state && within(((const SampleRow *)state)->draft_index, 0, MAX_DRAFT) ? state : NULL;
}

typedef struct {
    int32_t *token_ids, *positions, *slot_mapping, *state_rows;
    int32_t *query_start_loc, *seq_lens, *kv_indptr;
    Integers slots;
    Table table;
    const int32_t *ends;
    int64_t block_size, mask_token, lag;
} PreparePass;

static void prepare_pass(ThreadPool *pool, const void *arguments, int64_t rows) {
    const PreparePass *args = arguments;
    const int64_t used = count_used(args->slots), block = args->block_size;
    if (block < 1 || used * block > rows) return fail_index(pool);
    for (int64_t index = 0; index <= args->slots.size; index++) {
        args->query_start_loc[index] = lesser(index, used) * block;
        if (index < args->slots.size) args->seq_lens[index] = args->kv_indptr[index] = 0;
    }
    for (int64_t row = used * block; row < rows; row++)
        args->token_ids[row] = args->positions[row] = args->slot_mapping[row] = args->state_rows[row] = 0;
    for (int64_t index = 0; index < used; index++) {
        const int64_t slot = args->slots.data[index], row = index * block;
        const int32_t *state = drafting_row(&args->table, slot);
        if (!state) return fail_index(pool);
        const int64_t drafted = ((const SampleRow *)state)->draft_index;
        const int64_t first = ((const SampleRow *)state)->position - 1 + drafted - args->lag;
        if (!place_rows(&args->table, state, first, block, args->positions + row, args->slot_mapping + row))
            return fail_index(pool);
        for (int64_t n = 0; n < block; n++) {
            args->token_ids[row + n] = n ? args->mask_token : state[LAST_TOKEN + drafted];
            args->state_rows[row + n] = drafted ? index : args->slots.size + args->ends[slot];
        }
        args->seq_lens[index] = first + block;
        args->kv_indptr[index] = slot * args->table.columns + PAGE_TABLE;
    }
}

typedef struct {
    SampleRow *settings;
    int32_t *newest, *block_rows, *pick_rows;
    Integers slots;
    Table table;
    int64_t places, block_size;
} PreparePicks;

static void prepare_picks(ThreadPool *pool, const void *arguments, int64_t rows) {
    const PreparePicks *args = arguments;
    const int64_t used = count_used(args->slots);
    for (int64_t row = 0; row < rows; row++) {
        SampleRow *settings = args->settings + row;
        if (row >= args->places * used) {
            *settings = (SampleRow){.num_logprobs = -1};
            args->newest[row] = args->block_rows[row] = args->pick_rows[row] = 0;
            continue;
        }
        const int64_t index = row % used;
        const int32_t *state = drafting_row(&args->table, args->slots.data[index]);
        if (!state) return fail_index(pool);
        *settings = *(const SampleRow *)state;
        args->newest[row] = state[LAST_TOKEN + settings->draft_index];
        const int64_t place = settings->draft_index += row / used;
        settings->position += place;
        settings->flags = settings->num_logprobs = 0;
        args->block_rows[row] = index * args->block_size + place;
        args->pick_rows[row] = place * used + index;
    }
}
