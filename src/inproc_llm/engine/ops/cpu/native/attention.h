/* Attention over a paged cache.
 *
 * A page holds 16 tokens as [kv head][keys, values][square], with head_dim padded to a panel. In
 * a square of keys the tokens are the outputs; in one of values they are the inputs. A task takes
 * a tile of one kv head's queries through all their keys, a softmax, and all their values. A token
 * that a query may not see gets the weight 0, which leaves every sum as it was, bit for bit. */

typedef struct {
    char *data;
    int64_t pages, format, query_heads, kv_heads, head_dim;
} Cache;

INLINE int64_t keys_bytes(const Cache *cache) {
    return round_up(cache->head_dim, PANEL) / SIDE * square_bytes(cache->format);
}

/* The values follow the keys. */
INLINE char *keys_of(const Cache *cache, int64_t page, int64_t head) {
    return cache->data + (page * cache->kv_heads + head) * 2 * keys_bytes(cache);
}

typedef struct {
    float *out;
    const float *queries, *sinks;
    const int32_t *query_start_loc, *seq_lens, *kv_indptr, *kv_indices;
    const int32_t *ahead; /* The later tokens that each row sees in causal attention, or NULL. */
    int64_t max_sequences, max_pages, window, causal;
    double scale, soft_cap;
    Cache cache;
} Attention;

/* Some of a sequence's queries for one kv head, numbered row by row and then within the group. */
typedef struct {
    int32_t sequence, head, first, count;
} QueryTile;

typedef struct {
    const Attention *args;
    const QueryTile *tiles;
} AttentionJob;

/* Turns a row of scores into packed weights for the tokens from `begin` to `end`, and zeros for
 * the others. Returns the sum of the weights. */
INLINE float softmax_row(Format format, const Attention *args, float *scores, int64_t tokens,
                    int32_t begin, int32_t end, float sink, char *packed, int64_t rows,
                    int64_t row) {
    const float cap = args->soft_cap, scale = args->scale;
    const int is_capped = cap > 0;
    Floats most = splat(sink), sum = splat(0);
    for (int32_t n = 0; n < tokens; n += LANES) {
        Floats score = load(scores + n) * scale;
        if (is_capped) score = hyperbolic_tangent(score / cap) * cap;
        if (n < begin || n + LANES > end) {
            Ints token = lane_numbers() + n;
            score = choose((token >= begin) & (token < end), score, splat(-INFINITY));
        }
        store(scores + n, score);
        most = maximum(score, most);
    }
    float top = lane_max(most);
    for (int64_t n = 0; n < tokens; n += LANES) {
        Floats weight = exponential(load(scores + n) - top);
        sum += weight;
        pack_activations(format, packed, rows, row, n, weight);
    }
    return lane_sum(sum) + (args->sinks ? expf(sink - top) : 0);
}

INLINE void attend_as(Format format, const Attention *args, QueryTile part, Worker *worker) {
    const Cache *cache = &args->cache;
    const int64_t size = cache->head_dim, group = cache->query_heads / cache->kv_heads;
    const int64_t rows = part.count, square = square_bytes(format), keys = keys_bytes(cache);
    const int64_t first_row = args->query_start_loc[part.sequence];
    const int64_t length = args->seq_lens[part.sequence];
    const int64_t first_position = length - (args->query_start_loc[part.sequence + 1] - first_row);
    /* Every row sees this many tokens from its own on. */
    const int64_t reach = args->causal ? 1 : args->window ? args->window : length;

    int64_t heads[TILE_ROWS], places[TILE_ROWS], begins[TILE_ROWS] = {0}, ends[TILE_ROWS];
    int64_t last_end = 0;
    for (int64_t row = 0; row < rows; row++) {
        int64_t token = (part.first + row) / group;
        heads[row] = part.head * group + (part.first + row) % group;
        places[row] = ((first_row + token) * cache->query_heads + heads[row]) * size;
        prefetch_floats(args->queries + places[row], size);
        prefetch_floats(args->out + places[row], size);
        int64_t ahead = args->ahead ? args->ahead[first_row + token] : 0;
        if (ahead < 0) return worker_fail(worker, FAULT_INDEX);
        ends[row] = lesser(first_position + token + reach + ahead, length);
        last_end = greater(ends[row], last_end);
        begins[row] = args->window ? greater(first_position + token + 1 - args->window, 0) : 0;
    }
    const int64_t first_page = begins[0] / SIDE, skipped = first_page * SIDE;
    const int64_t pages = divide_up(last_end, SIDE) - first_page;
    const int64_t stride = round_up(pages * SIDE, PANEL), chunks = divide_up(size, SIDE);

    const int64_t listed = pages + OFFSETS_AHEAD + 1; /* The last page is repeated, for prefetches. */
    const int64_t packed_bytes = round_up(greater(pages, chunks) * rows * 4 * SIDE, 64);
    char *packed = worker_scratch(worker, packed_bytes + 4 * rows * stride + 8 * listed);
    if (!packed) return;
    float *scores = (float *)(packed + packed_bytes);
    int64_t *offsets = (int64_t *)(scores + rows * stride);
    const int32_t *table = args->kv_indices + args->kv_indptr[part.sequence] + first_page;
    for (int64_t n = 0; n < pages; n++) {
        if (table[n] < 0 || table[n] >= cache->pages) return worker_fail(worker, FAULT_INDEX);
        offsets[n] = keys_of(cache, table[n], part.head) - cache->data;
    }
    for (int64_t n = pages; n < listed; n++) offsets[n] = offsets[pages - 1];

    for (int64_t n = 0; !part.first && n < lesser(OFFSETS_AHEAD, pages); n++)
        for (int64_t line = 0; line < keys; line += 64) __builtin_prefetch(cache->data + offsets[n] + line);
    for (int64_t row = 0; row < rows; row++)
        pack_row(format, packed, rows, row, args->queries + places[row], size);
    Tile tile = {.activations = packed, .out_stride = stride, .chunks = chunks, .chunk_stride = square};
    for (int64_t n = 0; n < pages; n += 2) {
        tile.out = scores + n * SIDE;
        for (int column = 0; column < 2; column++) {
            tile.columns[column] = cache->data + offsets[n + column];
            /* After the last keys come the first values. */
            int64_t later = n + column + OFFSETS_AHEAD;
            int64_t place = later < pages ? offsets[later] : offsets[later - pages] + keys;
            tile.ahead.places[column] = (uintptr_t)cache->data + place;
        }
        tile.ahead.bytes = keys;
        multiply_tile(format, &tile, rows);
    }

    float totals[TILE_ROWS];
    for (int64_t row = 0; row < rows; row++)
        totals[row] = softmax_row(format, args, scores + row * stride, pages * SIDE,
                             begins[row] - skipped, ends[row] - skipped,
                             args->sinks ? args->sinks[heads[row]] : -INFINITY, packed, rows, row);

    _Alignas(64) float sums[TILE_ROWS * PANEL];
    tile = (Tile){.out = sums, .out_stride = PANEL, .activations = packed, .chunks = pages,
                  .offsets = offsets};
    for (int64_t panel = 0; panel < size; panel += PANEL) {
        tile.columns[0] = cache->data + keys + panel / SIDE * square;
        tile.columns[1] = tile.columns[0] + square;
        multiply_tile(format, &tile, rows);
        for (int64_t row = 0; row < rows; row++)
            for (int64_t n = panel; n < lesser(panel + PANEL, size); n += LANES)
                store_upto(args->out + places[row] + n, size - n,
                           load(sums + row * PANEL + n - panel) / totals[row]);
    }
}

static void attend(const void *argument, int64_t index, Worker *worker) {
    const AttentionJob *job = argument;
    WITH_CONSTANT_FORMAT(job->args->cache.format, attend_as, job->args, job->tiles[index], worker)
}

static void attention(ThreadPool *pool, const void *arguments, int64_t rows) {
    const Attention *args = arguments;
    const int64_t kv_heads = args->cache.kv_heads, group = args->cache.query_heads / kv_heads;
    int64_t most = kv_heads * (rows * group / TILE_ROWS + lesser(rows, args->max_sequences));
    QueryTile *tiles = pool_scratch(pool, most * sizeof *tiles);
    if (!tiles) return;
    int64_t count = 0, row = 0;
    for (int64_t s = 0; s < args->max_sequences && args->query_start_loc[s + 1] != row; s++) {
        int64_t own = args->query_start_loc[s + 1] - row, length = args->seq_lens[s];
        if (args->query_start_loc[s] != row || own < 0 || own > length || row + own > rows ||
            args->kv_indptr[s] < 0 ||
            args->kv_indptr[s] + divide_up(length, SIDE) > args->max_pages)
            return worker_fail(pool_caller(pool), FAULT_INDEX);
        int64_t queries = own * group, step = rows_per_tile(queries);
        for (int64_t head = 0; head < kv_heads; head++)
            for (int64_t first = 0; first < queries; first += step)
                tiles[count++] = (QueryTile){s, head, first, lesser(step, queries - first)};
        row += own;
    }
    int64_t width = args->cache.query_heads * args->cache.head_dim;
    memset(args->out + row * width, 0, 4 * (rows - row) * width);
    pool_run(pool, attend, &(AttentionJob){args, tiles}, count);
}
