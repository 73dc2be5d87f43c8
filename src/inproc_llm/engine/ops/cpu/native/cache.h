/* Moving and addressing the cache's entries, as reference/cache.py defines it. */

typedef struct {
    const int32_t *moves;
    int64_t words;
    const char *source;
    int64_t source_entries;
    char *target;
    int64_t target_entries, entry_bytes;
} CopyEntries;

#define COPY_BYTES (256 * 1024)

static void copy_piece(const void *arguments, int64_t index, Worker *worker) {
    const CopyEntries *args = arguments;
    const int64_t size = args->entry_bytes, pieces = divide_up(size, COPY_BYTES);
    const int32_t *move = args->moves + LIST_START + 2 * (index / pieces);
    const int64_t first = index % pieces * COPY_BYTES;
    memmove(args->target + move[1] * size + first, args->source + move[0] * size + first,
            lesser(COPY_BYTES, size - first));
}

static void copy_entries(ThreadPool *pool, const void *arguments, int64_t rows) {
    const CopyEntries *args = arguments;
    const int64_t count = args->moves[0];
    if (!within(LIST_START, 2 * count, args->words)) return fail_index(pool);
    for (int64_t n = 0; n < count; n++) {
        const int32_t *move = args->moves + LIST_START + 2 * n;
        if (!within(move[0], 1, args->source_entries) || !within(move[1], 1, args->target_entries))
            return fail_index(pool);
    }
    if (count) pool_run(pool, copy_piece, args, count * divide_up(args->entry_bytes, COPY_BYTES));
}

typedef struct {
    int32_t *slot_mapping;
    const int32_t *positions, *query_start_loc, *kv_indptr, *kv_indices;
    int64_t max_sequences, max_pages, offset;
} MapSlots;

static void map_slots(ThreadPool *pool, const void *arguments, int64_t rows) {
    const MapSlots *args = arguments;
    int64_t row = 0;
    for (int64_t s = 0; s < args->max_sequences && args->query_start_loc[s + 1] != row; s++) {
        const int64_t end = args->query_start_loc[s + 1];
        if (args->query_start_loc[s] != row || !within(row, end - row, rows)) return fail_index(pool);
        for (; row < end; row++) {
            const int64_t position = args->positions[row];
            const int64_t place = args->kv_indptr[s] + args->offset + position / SIDE;
            if (position < 0 || !within(place, 1, args->max_pages)) return fail_index(pool);
            args->slot_mapping[row] = (int64_t)args->kv_indices[place] * SIDE + position % SIDE;
        }
    }
    memset(args->slot_mapping + row, 0, 4 * (rows - row));
}
