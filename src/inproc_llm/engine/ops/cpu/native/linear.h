/* Matrices, packed as [column][panel of 32 outputs][chunk of 16 inputs][square], zero past their
 * edges, or quantised as codes.h describes.
 *
 * A panel's two columns lie half a matrix apart, so a thread reads two long streams. The hardware
 * prefetches those up to 40% faster than one. */

/* How far ahead of its reads a single pass over the weights prefetches, in each stream. */
#define STREAM_AHEAD (128 * LANES)

typedef struct {
    const char *data;
    const Quantization *quantization; /* NULL for plain weights. */
    const float *bias;
    int64_t format, outputs, inputs;
    int64_t panels; /* Of the whole matrix, also where this is a part of it. */
} Matrix;

INLINE int64_t column_bytes(const Matrix *matrix) {
    if (matrix->quantization) return matrix->quantization->column_bytes;
    return divide_up(matrix->inputs, SIDE) * square_bytes(matrix->format);
}

/* The part of a matrix from one of its panels on. */
INLINE Matrix from_panel(const Matrix *matrix, int64_t panel) {
    Matrix rest = *matrix;
    rest.data += panel * column_bytes(matrix);
    if (rest.bias) rest.bias += panel * PANEL;
    rest.outputs -= panel * PANEL;
    return rest;
}

/* A column of the first panel. */
INLINE const char *column_data(const Matrix *matrix, int column) {
    return matrix->data + column * matrix->panels * column_bytes(matrix);
}

INLINE int64_t place_in_column(Format format, uint64_t output, uint64_t input) {
    return input / SIDE * SIDE * SIDE + place_in_square(format, input % SIDE, output % SIDE);
}

typedef struct {
    float *out;
    const int32_t *token_ids;
    Matrix table;
} Embed;

static void embed_row(const void *arguments, int64_t row, Worker *worker) {
    const Embed *args = arguments;
    const int64_t token = args->token_ids[row], inputs = args->table.inputs;
    if (token < 0 || token >= args->table.outputs) return worker_fail(worker, FAULT_INDEX);
    const Matrix own = from_panel(&args->table, token / PANEL);
    const char *data = column_data(&own, token / SIDE % 2);
    float *out = args->out + row * inputs;
    if (own.quantization)
        return dequantize_output(own.quantization, data, inputs, token % SIDE, out, worker);
    for (int64_t input = 0; input < inputs; input++)
        out[input] = read_value(own.format, data, place_in_column(own.format, token, input));
}

static void embed(ThreadPool *pool, const void *arguments, int64_t rows) {
    each_row(pool, embed_row, arguments, rows, SIDE * ((const Embed *)arguments)->table.inputs);
}

INLINE int64_t packed_row_bytes(const Matrix *matrix) {
    if (matrix->quantization) return rounded_row_bytes(matrix->quantization, matrix->inputs);
    return divide_up(matrix->inputs, SIDE) * packed_chunk_bytes(matrix->format);
}

/* Packs one of the `rows` that are to be multiplied by a matrix, into its tile. */
static void pack_input(const Matrix *matrix, char *packed, int64_t rows, int64_t row, const float *x) {
    const int64_t step = rows_per_tile(rows), first = row - row % step;
    const int64_t count = lesser(step, rows - first);
    char *tile = packed + first * packed_row_bytes(matrix);
    if (matrix->quantization)
        return round_row(matrix->quantization, tile, count, row - first, x, matrix->inputs);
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

/* What the first tile prefetches of each column. Each further tile goes on from there. */
INLINE Prefetch first_prefetch(const Matrix *own, int64_t rows) {
    const Quantization *format = own->quantization;
    const int64_t bytes = column_bytes(own);
    /* With several passes, this panel is in the cache, and each pass fetches a part of the next. */
    int64_t lead = bytes, share = bytes / divide_up(rows, rows_per_tile(rows));
    if (is_one_pass(rows) && !format) lead = STREAM_AHEAD;
    if (is_one_pass(rows) && format && is_packed(codes_for_rows(format, rows))) {
        const int64_t with_scales = divide_up(own->inputs, format->group) * ahead_per_group(format);
        lead = format->codes_start + CODES_AHEAD + with_scales;
        share -= with_scales;
    }
    return (Prefetch){{(uintptr_t)own->data + lead, (uintptr_t)column_data(own, 1) + lead}, share};
}

/* One panel's outputs for all the packed rows. A row of `out` has room for the whole matrix's. */
static void multiply_panel(const Matrix *matrix, int64_t panel, const char *packed, int64_t rows,
                           float *out, Worker *worker) {
    const Matrix own = from_panel(matrix, panel);
    const int64_t step = rows_per_tile(rows);
    const char *columns[2] = {own.data, column_data(&own, 1)};
    _Alignas(64) float sums[TILE_ROWS * PANEL];
    QuantizedTile quantized = {.format = own.quantization, .inputs = own.inputs, .out = sums};
    if (own.quantization) {
        quantized.codes = codes_for_rows(own.quantization, rows);
        if (!unpack_panel(&quantized, columns, 2, worker)) return;
    }
    Prefetch ahead = first_prefetch(&own, rows);
    for (int64_t first = 0; first < rows; first += step) {
        const int64_t count = lesser(step, rows - first);
        const char *activations = packed + first * packed_row_bytes(matrix);
        for (int64_t row = first; row < first + count; row++)
            prefetch_floats(out + row * matrix->outputs + panel * PANEL, PANEL);
        if (own.quantization) {
            quantized.activations = activations;
            quantized.ahead = ahead;
            multiply_quantized(&quantized, count);
        } else {
            Tile tile = {
                .out = sums,
                .out_stride = PANEL,
                .activations = activations,
                .chunks = divide_up(own.inputs, SIDE),
                .columns = {columns[0], columns[1]},
                .chunk_stride = square_bytes(own.format),
                .ahead = ahead,
            };
            multiply_tile(own.format, &tile, count);
        }
        for (int column = 0; column < 2; column++) ahead.places[column] += ahead.bytes;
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
    multiply_panel(&job->args->matrix, panel, job->packed, job->rows, job->args->out, worker);
}

static void linear(ThreadPool *pool, const void *arguments, int64_t rows) {
    const Linear *args = arguments;
    LinearJob job = {args, rows, pool_scratch(pool, rows * packed_row_bytes(&args->matrix))};
    if (!job.packed) return;
    pool_run(pool, pack_tile, &job, divide_up(rows, rows_per_tile(rows)));
    pool_run(pool, linear_panel, &job, divide_up(args->matrix.outputs, PANEL));
}
