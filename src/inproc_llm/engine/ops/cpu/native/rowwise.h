/* Operations on each row of float32 activations by itself. */

INLINE void rms_norm(float *out, const float *x, const float *weight, float offset, float eps,
                     int64_t width) {
    Floats squares = splat(0);
    for (int64_t n = 0; n < width; n += LANES) {
        Floats value = load_upto(x + n, width - n, 0);
        squares = fused(value, value, squares);
    }
    float scale = 1 / sqrtf(lane_sum(squares) / width + eps);
    for (int64_t n = 0; n < width; n += LANES) {
        Floats gain = load_upto(weight + n, width - n, 0) + offset;
        store_upto(out + n, width - n, load_upto(x + n, width - n, 0) * scale * gain);
    }
}

typedef struct {
    float *out, *total;
    const float *x, *residual, *weight; /* With no residual, there is no total. */
    double offset, eps;
    int64_t width;
} AddRmsNorm;

static void add_rms_norm_row(const void *arguments, int64_t row, Worker *worker) {
    const AddRmsNorm *args = arguments;
    int64_t width = args->width;
    const float *x = args->x + row * width;
    if (args->residual) {
        const float *residual = args->residual + row * width;
        float *total = args->total + row * width;
        for (int64_t n = 0; n < width; n += LANES) {
            Floats sum = load_upto(x + n, width - n, 0) + load_upto(residual + n, width - n, 0);
            store_upto(total + n, width - n, sum);
        }
        x = total;
    }
    rms_norm(args->out + row * width, x, args->weight, args->offset, args->eps, width);
}

static void add_rms_norm(ThreadPool *pool, const void *arguments, int64_t rows) {
    each_row(pool, add_rms_norm_row, arguments, rows, ((const AddRmsNorm *)arguments)->width);
}

typedef struct {
    float *out;
    const float *gate_up;
    int64_t width;
} SiluAndMul;

static void silu_and_mul_row(const void *arguments, int64_t row, Worker *worker) {
    const SiluAndMul *args = arguments;
    int64_t width = args->width;
    const float *gates = args->gate_up + row * 2 * width, *ups = gates + width;
    for (int64_t n = 0; n < width; n += LANES) {
        Floats gate = load_upto(gates + n, width - n, 0), up = load_upto(ups + n, width - n, 0);
        store_upto(args->out + row * width + n, width - n, gate * sigmoid(gate) * up);
    }
}

static void silu_and_mul(ThreadPool *pool, const void *arguments, int64_t rows) {
    int64_t width = ((const SiluAndMul *)arguments)->width;
    each_row(pool, silu_and_mul_row, arguments, rows, 4 * width);
}

typedef struct {
    float *out;
    const float *x;
    const int32_t *rows; /* NULL copies every row to its own place. */
    int64_t x_rows, width;
} GatherRows;

static void gather_row(const void *arguments, int64_t row, Worker *worker) {
    const GatherRows *args = arguments;
    int64_t source = args->rows ? args->rows[row] : row;
    if (source < 0 || source >= args->x_rows) return worker_fail(worker, FAULT_INDEX);
    memmove(args->out + row * args->width, args->x + source * args->width, 4 * args->width);
}

static void gather_rows(ThreadPool *pool, const void *arguments, int64_t rows) {
    each_row(pool, gather_row, arguments, rows, ((const GatherRows *)arguments)->width);
}

typedef struct {
    float *out;
    const float *x, *vectors;
    const int32_t *chosen;
    int64_t add, width;
} PlaceRows;

static void place_vector(const void *arguments, int64_t row, Worker *worker) {
    const PlaceRows *args = arguments;
    const int64_t width = args->width;
    const float *x = args->x + row * width, *vector = args->vectors + row * width;
    float *out = args->out + row * width;
    if (args->chosen[row] && args->add)
        for (int64_t n = 0; n < width; n += LANES) {
            Floats sum = load_upto(x + n, width - n, 0) + load_upto(vector + n, width - n, 0);
            store_upto(out + n, width - n, sum);
        }
    else
        memcpy(out, args->chosen[row] ? vector : x, 4 * width);
}

static void place_vectors(ThreadPool *pool, const void *arguments, int64_t rows) {
    each_row(pool, place_vector, arguments, rows, ((const PlaceRows *)arguments)->width);
}

typedef struct {
    float *out;
    const float *x;
    const int32_t *columns;
    int64_t x_width, width;
} GatherColumns;

static void gather_columns_row(const void *arguments, int64_t row, Worker *worker) {
    const GatherColumns args = *(const GatherColumns *)arguments;
    for (int64_t n = 0; n < args.width; n++) {
        const int64_t source = args.columns[n];
        if (source < 0 || source >= args.x_width) return worker_fail(worker, FAULT_INDEX);
        args.out[row * args.width + n] = args.x[row * args.x_width + source];
    }
}

static void gather_columns(ThreadPool *pool, const void *arguments, int64_t rows) {
    each_row(pool, gather_columns_row, arguments, rows, ((const GatherColumns *)arguments)->width);
}
