/* How the kernels of recurrent layers find a sequence's rows, its slot and its logged drafts. */

typedef struct {
    int32_t accepted, drafted;
} DraftCounts;

typedef struct {
    const int32_t *query_start_loc, *seq_lens, *state_indices;
    int64_t max_sequences, max_slots;
    /* Without drafts, these are NULL and 0. */
    const DraftCounts *counts;
    float *log;
    int64_t log_rows, log_width;
} Sequences;

INLINE DraftCounts drafts_of(const Sequences *all, int64_t sequence) {
    return all->counts ? all->counts[sequence] : (DraftCounts){0};
}

/* Checks the sequences, and returns how many there are. */
static int64_t count_sequences(ThreadPool *pool, const Sequences *all, int64_t rows) {
    int64_t count = 0, row = 0;
    for (; count < all->max_sequences && all->query_start_loc[count + 1] != row; count++) {
        const int64_t end = all->query_start_loc[count + 1];
        const DraftCounts drafts = drafts_of(all, count);
        if (all->query_start_loc[count] != row || !within(row, end - row, rows) ||
            !within(all->state_indices[count], 1, all->max_slots) ||
            !within(0, drafts.accepted, all->log_rows) ||
            !within(0, drafts.drafted, lesser(all->log_rows, end - row - 1))) {
            fail_index(pool);
            return 0;
        }
        row = end;
    }
    return count;
}

/* Zeroes the rows of `out` after the first `count` sequences. */
static void zero_padding(const Sequences *all, int64_t count, float *out, int64_t rows,
                         int64_t width) {
    const int64_t row = count ? all->query_start_loc[count] : 0;
    memset(out + row * width, 0, 4 * (rows - row) * width);
}

INLINE int64_t rows_of(const Sequences *all, int64_t sequence) {
    return all->query_start_loc[sequence + 1] - all->query_start_loc[sequence];
}

INLINE int begins_now(const Sequences *all, int64_t sequence) {
    return all->seq_lens[sequence] == rows_of(all, sequence);
}

INLINE float *logged_row(const Sequences *all, int64_t sequence, int64_t row) {
    return all->log + (all->state_indices[sequence] * all->log_rows + row) * all->log_width;
}
