/* The request table's operations, as reference/step.py defines them. The layouts are those of
 * request_table.py. */

typedef struct {
    float temperature, top_p, min_p;
    int32_t top_k;
    uint32_t seed_low, seed_high;
    int32_t position, slot;
    float repetition_penalty, presence_penalty, frequency_penalty;
    int32_t min_length, flags, num_logprobs, draft_index, unused;
} SampleRow;

enum { HAS_COUNTS = 1, HAS_BIAS = 2, PROCESSED_LOGPROBS = 4 };
enum { IN_PROMPT = 1, IS_STOP_TOKEN = 2, ONE_COUNT = 4 };
enum { DECODING = -1, DRAFTING = -2, NO_TOKEN = -1, REJECTED = -2 };
enum { MAX_DRAFT = 64, LIST_START = 4 };
enum { PREVIOUS_TOKEN = sizeof(SampleRow) / 4, LAST_TOKEN, DRAFT, PAGE_TABLE = DRAFT + MAX_DRAFT };

typedef struct {
    int32_t *data;
    int64_t rows, columns;
} Table;

/* NULL if there is no such row. */
INLINE int32_t *table_row(const Table *table, int64_t row) {
    return row >= 0 && row < table->rows ? table->data + row * table->columns : NULL;
}

typedef struct {
    const int32_t *data;
    int64_t columns;
} Schedule;

typedef struct {
    int64_t first_token, num_tokens, first_logits, num_logits, slot, start;
} ScheduledSeq;

/* Past the last sequence, `num_tokens` is 0. */
INLINE ScheduledSeq scheduled(const Schedule *schedule, int64_t index) {
    if (index + 1 >= schedule->columns) return (ScheduledSeq){0};
    const int32_t *tokens = schedule->data + index, *logits = tokens + schedule->columns;
    const int32_t *slot = logits + schedule->columns, *start = slot + schedule->columns;
    return (ScheduledSeq){tokens[0], (int64_t)tokens[1] - tokens[0], logits[0],
                          (int64_t)logits[1] - logits[0], *slot, *start};
}

INLINE int within(int64_t first, int64_t count, int64_t size) {
    return first >= 0 && count >= 0 && first + count <= size;
}

static void fail_index(ThreadPool *pool) { worker_fail(pool_caller(pool), FAULT_INDEX); }

typedef struct {
    const int32_t *updates;
    int64_t words;
    Table table;
} Updates;

static void scatter(ThreadPool *pool, const void *arguments, int64_t rows) {
    const Updates *args = arguments;
    const int64_t count = args->updates[0];
    if (!within(LIST_START, 3 * count, args->words)) return fail_index(pool);
    for (int64_t n = 0; n < count; n++) {
        const int32_t *entry = args->updates + LIST_START + 3 * n;
        int32_t *row = table_row(&args->table, entry[0]);
        if (!row || !within(entry[1], 1, args->table.columns)) return fail_index(pool);
        row[entry[1]] = entry[2];
    }
}

static void fill_rows(ThreadPool *pool, const void *arguments, int64_t rows) {
    const Updates *args = arguments;
    const int64_t count = args->updates[0], columns = args->table.columns;
    if (!within(LIST_START, 2 * count, args->words)) return fail_index(pool);
    for (int64_t n = 0; n < count; n++) {
        const int32_t *entry = args->updates + LIST_START + 2 * n, value = entry[1];
        int32_t *row = table_row(&args->table, entry[0]);
        if (!row) return fail_index(pool);
        for (int64_t column = 0; column < columns; column++) row[column] = value;
    }
}

typedef struct {
    int32_t *token_ids, *positions, *slot_mapping, *seq_lens, *kv_indptr;
    const int32_t *prompt_ids;
    Schedule schedule;
    Table table;
    int32_t *logits_indices;
    SampleRow *settings;
    int64_t max_logits, vocab_size;
} PrepareInputs;

/* Returns whether the sequence fits the tables. */
static int prepare_sequence(const PrepareInputs *args, ScheduledSeq seq, int64_t index) {
    const int32_t *state = table_row(&args->table, seq.slot);
    if (!state) return 0;
    const SampleRow *header = (const SampleRow *)state;
    const int32_t *tokens = args->prompt_ids + seq.first_token;
    int64_t first = seq.start;
    if (seq.start < 0) {
        int64_t offset = seq.start == DECODING ? 0 : (int64_t)header->draft_index - 1;
        if (!within(offset + 1, seq.num_tokens, MAX_DRAFT + 2)) return 0;
        tokens = state + LAST_TOKEN + offset;
        first = header->position + offset - 1;
    }
    if (!within(first, seq.num_tokens, (args->table.columns - PAGE_TABLE) * SIDE)) return 0;
    for (int64_t n = 0; n < seq.num_tokens; n++) {
        int64_t row = seq.first_token + n, position = first + n;
        args->token_ids[row] = tokens[n] < args->vocab_size ? tokens[n] : 0;
        args->positions[row] = position;
        args->slot_mapping[row] = (int64_t)state[PAGE_TABLE + position / SIDE] * SIDE + position % SIDE;
    }
    args->seq_lens[index] = first + seq.num_tokens;
    args->kv_indptr[index] = seq.slot * args->table.columns + PAGE_TABLE;
    for (int64_t n = 0; n < seq.num_logits; n++) {
        int64_t own = seq.num_tokens - seq.num_logits + n;
        SampleRow *settings = args->settings + seq.first_logits + n;
        args->logits_indices[seq.first_logits + n] = seq.first_token + own;
        *settings = *header;
        settings->position = first + own + 1;
        settings->draft_index = first + own + 1 - header->position;
        if (seq.start == DRAFTING) settings->flags = settings->num_logprobs = 0;
    }
    return 1;
}

static void prepare_inputs(ThreadPool *pool, const void *arguments, int64_t rows) {
    const PrepareInputs *args = arguments;
    int64_t index = 0, row = 0, logits = 0;
    for (ScheduledSeq seq; (seq = scheduled(&args->schedule, index)).num_tokens; index++) {
        if (seq.first_token != row || !within(row, seq.num_tokens, rows) ||
            seq.first_logits != logits || !within(logits, seq.num_logits, args->max_logits) ||
            seq.num_logits > seq.num_tokens || !prepare_sequence(args, seq, index))
            return fail_index(pool);
        row += seq.num_tokens;
        logits += seq.num_logits;
    }
    for (; index < args->schedule.columns - 1; index++)
        args->seq_lens[index] = args->kv_indptr[index] = 0;
    for (; row < rows; row++) args->token_ids[row] = args->positions[row] = args->slot_mapping[row] = 0;
    for (; logits < args->max_logits; logits++) {
        args->logits_indices[logits] = 0;
        args->settings[logits] = (SampleRow){.num_logprobs = -1};
    }
}

typedef struct {
    int32_t *out;
    const int32_t *sampled;
    Schedule schedule;
    Table table, token_state;
} Verify;

static void verify(ThreadPool *pool, const void *arguments, int64_t rows) {
    const Verify *args = arguments;
    ScheduledSeq seq;
    for (int64_t index = 0; (seq = scheduled(&args->schedule, index)).num_tokens; index++) {
        int32_t *state = table_row(&args->table, seq.slot);
        if (!state || !within(seq.first_logits, seq.num_logits, rows) || seq.num_logits > MAX_DRAFT + 1)
            return fail_index(pool);
        SampleRow *header = (SampleRow *)state;
        int32_t *counts = header->flags & HAS_COUNTS ? table_row(&args->token_state, 2 * seq.slot) : NULL;
        int accepting = 1;
        for (int64_t n = 0; n < seq.num_logits; n++) {
            int32_t token = args->sampled[seq.first_logits + n];
            args->out[seq.first_logits + n] = accepting ? token : REJECTED;
            if (!accepting) continue;
            accepting = n < MAX_DRAFT && token == state[DRAFT + n];
            token = greater(token, 0);
            if (counts && token >= args->token_state.columns) return fail_index(pool);
            if (counts) counts[token] += ONE_COUNT;
            state[PREVIOUS_TOKEN] = state[LAST_TOKEN];
            state[LAST_TOKEN] = token;
            header->position++;
            header->draft_index = 0;
        }
    }
}

typedef struct {
    const int32_t *tokens;
    const float *logprobs;
    const SampleRow *settings;
    Table table;
    int32_t *draft_tokens;
    float *draft_logprobs;
    int64_t max_draft, vocab_size;
} AppendDrafts;

static void append_drafts(ThreadPool *pool, const void *arguments, int64_t rows) {
    const AppendDrafts *args = arguments;
    for (int64_t row = 0; row < rows; row++) {
        const int64_t slot = args->settings[row].slot, place = args->settings[row].draft_index;
        if (!slot) continue;
        int32_t *state = table_row(&args->table, slot), token = args->tokens[row];
        if (!state || !within(place, 1, lesser(args->max_draft, MAX_DRAFT))) return fail_index(pool);
        const int valid = within(token, 1, args->vocab_size);
        const int64_t cell = (slot - 1) * args->max_draft + place;
        SampleRow *header = (SampleRow *)state;
        state[DRAFT + place] = args->draft_tokens[cell] = valid ? token : 0;
        header->draft_index = greater(header->draft_index, place + 1);
        args->draft_logprobs[cell] = valid ? args->logprobs[row] : -INFINITY;
    }
}
