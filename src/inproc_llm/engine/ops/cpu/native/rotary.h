/* Rotary positions, and writing keys and values into the pages that attention.h describes. */

#define ROPE_AXES 3

typedef struct {
    float *out;
    const int32_t *positions;
    /* For positions in parts: each row's offsets, and the part of each frequency. Else NULL. */
    const int32_t *offsets, *axes;
    const float *frequencies;
    double scale;
    int64_t pairs;
} RopeCosSin;

static void rope_cos_sin_row(const void *arguments, int64_t row, Worker *worker) {
    const RopeCosSin *args = arguments;
    float *out = args->out + row * 2 * args->pairs;
    for (int64_t n = 0; n < args->pairs; n++) {
        int64_t position = args->positions[row];
        if (args->offsets) {
            const int64_t axis = args->axes[n];
            if (axis < 0 || axis >= ROPE_AXES) return worker_fail(worker, FAULT_INDEX);
            position += args->offsets[row * ROPE_AXES + axis];
        }
        float angle = (float)position * args->frequencies[n];
        out[n] = cosf(angle) * (float)args->scale;
        out[args->pairs + n] = sinf(angle) * (float)args->scale;
    }
}

static void rope_cos_sin(ThreadPool *pool, const void *arguments, int64_t rows) {
    each_row(pool, rope_cos_sin_row, arguments, rows, 64 * ((const RopeCosSin *)arguments)->pairs);
}

typedef struct {
    const float *weight; /* NULL: no norm. */
    double offset, eps;
} HeadNorm;

typedef struct {
    float *queries;
    const float *qkv, *angles;
    const int32_t *slot_mapping;
    int64_t pairs;
    HeadNorm query_norm, key_norm;
    Cache cache;
} RotateAndCache;

INLINE const float *head_of(const RotateAndCache *args, int64_t row, int64_t head) {
    const Cache *cache = &args->cache;
    return args->qkv + (row * (cache->query_heads + 2 * cache->kv_heads) + head) * cache->head_dim;
}

INLINE void norm_and_rotate(const RotateAndCache *args, const HeadNorm *norm, int64_t row,
                            int64_t head, float *out) {
    const int64_t size = args->cache.head_dim, pairs = args->pairs;
    if (norm->weight)
        rms_norm(out, head_of(args, row, head), norm->weight, norm->offset, norm->eps, size);
    else
        memcpy(out, head_of(args, row, head), 4 * size);
    for (int64_t n = 0; n < pairs; n += LANES) {
        const float *angles = args->angles + row * 2 * pairs + n;
        int64_t left = pairs - n;
        Floats cos = load_upto(angles, left, 0), sin = load_upto(angles + pairs, left, 0);
        Floats first = load_upto(out + n, left, 0), second = load_upto(out + pairs + n, left, 0);
        store_upto(out + n, left, first * cos - second * sin);
        store_upto(out + pairs + n, left, second * cos + first * sin);
    }
}

static void rotate_queries(const void *arguments, int64_t row, Worker *worker) {
    const RotateAndCache *args = arguments;
    int64_t heads = args->cache.query_heads, size = args->cache.head_dim;
    for (int64_t head = 0; head < heads; head++)
        norm_and_rotate(args, &args->query_norm, row, head, args->queries + (row * heads + head) * size);
}

typedef struct {
    const RotateAndCache *args;
    int64_t rows;
} CacheJob;

INLINE void cache_head_as(Format format, const CacheJob *job, int64_t head, Worker *worker) {
    const RotateAndCache *args = job->args;
    const Cache *cache = &args->cache;
    const int64_t size = cache->head_dim, bytes = keys_bytes(cache);
    float *key = worker_scratch(worker, 4 * size);
    if (!key) return;
    for (int64_t row = 0; row < job->rows; row++) {
        int64_t slot = args->slot_mapping[row], token = slot % SIDE;
        if (slot < 0 || slot / SIDE >= cache->pages) return worker_fail(worker, FAULT_INDEX);
        char *keys = keys_of(cache, slot / SIDE, head), *values = keys + bytes;
        /* Attention multiplies a page's unused part by 0, so no NaN may be left there. */
        if (token == 0) memset(keys, 0, 2 * bytes);
        norm_and_rotate(args, &args->key_norm, row, cache->query_heads + head, key);
        const float *value = head_of(args, row, cache->query_heads + cache->kv_heads + head);
        for (uint64_t n = 0; n < (uint64_t)size; n++) {
            int64_t square = n / SIDE * SIDE * SIDE;
            write_value(format, keys, square + place_in_square(format, n % SIDE, token), key[n]);
            write_value(format, values, square + place_in_square(format, token, n % SIDE), value[n]);
        }
    }
}

/* One thread takes all of a head's rows, in order: neighbouring tokens share cache lines. */
static void cache_head(const void *argument, int64_t head, Worker *worker) {
    const CacheJob *job = argument;
    WITH_CONSTANT_FORMAT(job->args->cache.format, cache_head_as, job, head, worker)
}

static void rotate_and_cache(ThreadPool *pool, const void *arguments, int64_t rows) {
    const Cache *cache = &((const RotateAndCache *)arguments)->cache;
    each_row(pool, rotate_queries, arguments, rows, cache->query_heads * cache->head_dim);
    pool_run(pool, cache_head, &(CacheJob){arguments, rows}, cache->kv_heads);
}
