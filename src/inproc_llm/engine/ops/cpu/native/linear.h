/* Matrices, packed as [column][panel of 32 outputs][chunk of 16 inputs][square], zero past their
 * edges, or quantised as quantized.h describes.
 *
 * A panel's two columns lie half a matrix apart, so a thread reads two long streams. The hardware
 * prefetches those up to 40% faster than one. */

/* How far ahead of its reads a single pass over the weights prefetches, in each stream. */
#define STREAM_AHEAD (128 * LANES)

typedef struct {
    const char *data, *scales;
    const float *bias;
    int64_t format, outputs, inputs;
    int64_t panels; /* Of the whole matrix, also where this is a part of it. */
} Matrix;

INLINE int64_t column_bytes(const Matrix *matrix) {
    if (is_quantized(matrix->format)) return column_code_bytes(matrix->format, matrix->inputs);
    return divide_up(matrix->inputs, SIDE) * square_bytes(matrix->format);
}

/* The part of a matrix from one of its panels on. */
INLINE Matrix from_panel(const Matrix *matrix, int64_t panel) {
    Matrix rest = *matrix;
    rest.data += panel * column_bytes(matrix);
    if (rest.scales) rest.scales += panel * column_scale_bytes(rest.format, rest.inputs);
    if (rest.bias) rest.bias += panel * PANEL;
    rest.outputs -= panel * PANEL;
    return rest;
}

/* A column of the first panel. */
INLINE const char *column_data(const Matrix *matrix, int column) {
    return matrix->data + column * matrix->panels * column_bytes(matrix);
}

INLINE const char *column_scales(const Matrix *matrix, int column) {
    return matrix->scales + column * matrix->panels * column_scale_bytes(matrix->format, matrix->inputs);
}

INLINE int64_t place_in_column(Format format, uint64_t output, uint64_t input) {
    return input / SIDE * SIDE * SIDE + place_in_square(format, input % SIDE, output % SIDE);
}

/* Copies plain rows of the same format into a matrix, from its output `first` on. */
typedef struct {
    char *matrix;
    const char *values;
    int64_t format, inputs, panels, first;
} PackMatrix;

typedef struct {
    const PackMatrix *args;
    int64_t rows;
} PackJob;

INLINE void pack_outputs(Format format, const PackMatrix *args, int64_t begin, int64_t end) {
    const int64_t size = value_bytes(format), inputs = args->inputs;
    const int64_t together = format == BFLOAT16 ? 2 : 1;
    for (int64_t chunk = 0; chunk < inputs; chunk += SIDE) {
        for (int64_t row = begin; row < end; row++) {
            const char *from = args->values + (row * inputs + chunk) * size;
            const int64_t output = args->first + row;
            const int64_t column = column_number(args->panels, output) * SIDE * round_up(inputs, SIDE);
            char *to = args->matrix + (column + place_in_column(format, output, chunk)) * size;
            if (chunk + SIDE <= inputs) {
                UNROLLED for (int input = 0; input < SIDE; input += together)
                    memcpy(to + input * SIDE * size, from + input * size, together * size);
                continue;
            }
            for (int64_t input = 0; input < inputs - chunk; input++)
                memcpy(to + place_in_square(format, input, 0) * size, from + input * size, size);
        }
    }
}

static void pack_task(const void *argument, int64_t index, Worker *worker) {
    const PackJob *job = argument;
    int64_t end = lesser((index + 1) * PANEL, job->rows);
    WITH_CONSTANT_FORMAT(job->args->format, pack_outputs, job->args, index * PANEL, end)
}

static void pack_matrix(ThreadPool *pool, const void *arguments, int64_t rows) {
    pool_run(pool, pack_task, &(PackJob){arguments, rows}, divide_up(rows, PANEL));
}

typedef struct {
    float *out;
    const int32_t *token_ids;
    Matrix table; /* Not MXFP4. */
} Embed;

static void embed_row(const void *arguments, int64_t row, Worker *worker) {
    const Embed *args = arguments;
    const int64_t token = args->token_ids[row], inputs = args->table.inputs;
    if (token < 0 || token >= args->table.outputs) return worker_fail(worker, FAULT_INDEX);
    const Matrix own = from_panel(&args->table, token / PANEL);
    const int column = token / SIDE % 2;
    const char *data = column_data(&own, column);
    for (int64_t input = 0; input < inputs; input++)
        args->out[row * inputs + input] =
            own.format == INT8 ? int8_weight(data, column_scales(&own, column), token % SIDE, input)
                               : read_value(own.format, data, place_in_column(own.format, token, input));
}

static void embed(ThreadPool *pool, const void *arguments, int64_t rows) {
    each_row(pool, embed_row, arguments, rows, SIDE * ((const Embed *)arguments)->table.inputs);
}

INLINE int64_t packed_row_bytes(const Matrix *matrix) {
    if (is_quantized(matrix->format)) return rounded_row_bytes(matrix->format, matrix->inputs);
    return divide_up(matrix->inputs, SIDE) * packed_chunk_bytes(matrix->format);
}

/* Packs one of the `rows` that are to be multiplied by a matrix, into its tile. */
static void pack_input(const Matrix *matrix, char *packed, int64_t rows, int64_t row, const float *x) {
    const int64_t step = rows_per_tile(rows), first = row - row % step;
    const int64_t count = lesser(step, rows - first);
    char *tile = packed + first * packed_row_bytes(matrix);
    if (is_quantized(matrix->format))
        return round_row(matrix->format, tile, count, row - first, x, matrix->inputs);
    WITH_CONSTANT_FORMAT(matrix->format, pack_row, tile, count, row - first, x, matrix->inputs)
}

/* Adds the bias to a tile's sums, and stores those that are inside the matrix. */
INLINE void store_panel(float *out, int64_t outputs, const float *bias, int64_t panel,
                        const float *sums, int64_t rows) {
    for (int64_t n = panel * PANEL; n < lesser((panel + 1) * PANEL, outputs); n += LANES) {
        Floats shift = bias ? load_upto(bias + n, outputs - n, 0) : splat(0);
        for (int64_t row = 0; row < rows; row++)
            store_upto(out + row * outputs + n, outputs - n,
                       load(sums + row * PANEL + n % PANEL) + shift);
    }
}

/* One panel's outputs for all the packed rows. A row of `out` has room for the whole matrix's. */
static void multiply_panel(const Matrix *matrix, int64_t panel, const char *packed, int64_t rows,
                           float *out) {
    const Matrix own = from_panel(matrix, panel);
    const int64_t step = rows_per_tile(rows), tiles = divide_up(rows, step);
    const int64_t bytes = column_bytes(matrix);
    const char *left = own.data, *right = column_data(&own, 1);
    _Alignas(64) float sums[TILE_ROWS * PANEL];
    /* With several passes, this panel is in the cache, and each pass fetches a part of the next. */
    int64_t lead = is_one_pass(rows) ? STREAM_AHEAD : bytes;
    for (int64_t first = 0; first < rows; first += step, lead += bytes / tiles) {
        const int64_t count = lesser(step, rows - first);
        const char *activations = packed + first * packed_row_bytes(matrix);
        const Prefetch ahead = {{(uintptr_t)left + lead, (uintptr_t)right + lead}, bytes / tiles};
        for (int64_t row = first; row < first + count; row++)
            prefetch_floats(out + row * matrix->outputs + panel * PANEL, PANEL);
        if (is_quantized(own.format)) {
            QuantizedTile tile = {
                .out = sums,
                .activations = activations,
                .codes = {left, right},
                .scales = {own.scales, column_scales(&own, 1)},
                .inputs = own.inputs,
                .ahead = ahead,
            };
            multiply_quantized(own.format, &tile, count);
        } else {
            Tile tile = {
                .out = sums,
                .out_stride = PANEL,
                .activations = activations,
                .chunks = divide_up(own.inputs, SIDE),
                .columns = {left, right},
                .chunk_stride = square_bytes(own.format),
                .ahead = ahead,
            };
            multiply_tile(own.format, &tile, count);
        }
        store_panel(out + first * matrix->outputs, matrix->outputs, matrix->bias, panel, sums, count);
    }
}

typedef struct {
    float *out;
    const float *x;
    Matrix matrix;
} Linear;

typedef struct {
    const Linear *args;
    int64_t rows;
    char *packed;
} LinearJob;

static void pack_tile(const void *argument, int64_t index, Worker *worker) {
    const LinearJob *job = argument;
    const Matrix *matrix = &job->args->matrix;
    const int64_t step = rows_per_tile(job->rows);
    for (int64_t row = index * step; row < lesser((index + 1) * step, job->rows); row++)
        pack_input(matrix, job->packed, job->rows, row, job->args->x + row * matrix->inputs);
}

static void linear_panel(const void *argument, int64_t panel, Worker *worker) {
    const LinearJob *job = argument;
    multiply_panel(&job->args->matrix, panel, job->packed, job->rows, job->args->out);
}

static void linear(ThreadPool *pool, const void *arguments, int64_t rows) {
    const Linear *args = arguments;
    LinearJob job = {args, rows, pool_scratch(pool, rows * packed_row_bytes(&args->matrix))};
    if (!job.packed) return;
    pool_run(pool, pack_tile, &job, divide_up(rows, rows_per_tile(rows)));
    pool_run(pool, linear_panel, &job, divide_up(args->matrix.outputs, PANEL));
}
