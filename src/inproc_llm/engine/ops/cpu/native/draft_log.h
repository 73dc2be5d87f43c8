/* Keeping the draft rows of recurrent layers, as reference/draft_log.py defines it. */

typedef struct {
    int32_t first_position, rows;
} LogSpan;

typedef struct {
    DraftCounts *counts;
    LogSpan *spans;
    const int32_t *seq_lens;
    int64_t max_slots;
    Schedule schedule;
} CountDrafts;

static void count_drafts(ThreadPool *pool, const void *arguments, int64_t rows) {
    const CountDrafts *args = arguments;
    memset(args->counts, 0, (args->schedule.columns - 1) * sizeof *args->counts);
    ScheduledSeq seq;
    for (int64_t index = 0; (seq = scheduled(&args->schedule, index)).num_tokens; index++) {
        if (!within(seq.slot, 1, args->max_slots)) return fail_index(pool);
        LogSpan *span = args->spans + seq.slot;
        const int64_t length = args->seq_lens[index], past = length - seq.num_tokens;
        const int64_t accepted = past - span->first_position;
        const int64_t drafted = seq.start < 0 ? seq.num_tokens - 1 : 0;
        args->counts[index] =
            (DraftCounts){past && within(0, accepted, span->rows) ? accepted : 0, drafted};
        *span = (LogSpan){length - drafted, drafted};
    }
}

typedef struct {
    const float *x, *qkv, *gates;
    Sequences sequences;
    int64_t channels, gate_width;
} LogDrafts;

static void log_sequence(const void *arguments, int64_t sequence, Worker *worker) {
    const LogDrafts *args = arguments;
    const Sequences *all = &args->sequences;
    const int64_t channels = args->channels, gate_width = args->gate_width;
    const int64_t kv_width = all->log_width - channels - gate_width;
    const int64_t drafted = drafts_of(all, sequence).drafted;
    for (int64_t n = 0; n < drafted; n++) {
        const int64_t row = all->query_start_loc[sequence + 1] - drafted + n;
        float *logged = logged_row(all, sequence, n);
        memcpy(logged, args->x + row * channels, 4 * channels);
        memcpy(logged + channels, args->qkv + (row + 1) * channels - kv_width, 4 * kv_width);
        memcpy(logged + channels + kv_width, args->gates + row * gate_width, 4 * gate_width);
    }
}

static void log_drafts(ThreadPool *pool, const void *arguments, int64_t rows) {
    const LogDrafts *args = arguments;
    const int64_t count = count_sequences(pool, &args->sequences, rows);
    int has_drafts = 0;
    for (int64_t n = 0; n < count; n++) has_drafts |= drafts_of(&args->sequences, n).drafted > 0;
    if (has_drafts) pool_run(pool, log_sequence, args, count);
}
