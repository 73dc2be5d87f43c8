/* Matrices, packed as [panel of 32 outputs][chunk of 16 inputs][2 squares], zero past their edges,
 * or quantised as quantized.h describes. */

/* How far ahead of its reads a single pass over the weights prefetches. */
#define STREAM_AHEAD 4096

typedef struct {
    const char *data, *scales;
    const float *bias;
    int64_t format, outputs, inputs;
} Matrix;

INLINE int64_t panel_bytes(const Matrix *matrix) {
    if (is_quantized(matrix->format)) return panel_code_bytes(matrix->format, matrix->inputs);
    return divide_up(matrix->inputs, SIDE) * 2 * square_bytes(matrix->format);
}

/* The part of a matrix from one of its panels on. */
INLINE Matrix from_panel(const Matrix *matrix, int64_t panel) {
    Matrix rest = *matrix;
    rest.data += panel * panel_bytes(matrix);
    if (rest.scales) rest.scales += panel * panel_scale_bytes(rest.format, rest.inputs);
    if (rest.bias) rest.bias += panel * PANEL;
    rest.outputs -= panel * PANEL;
    return rest;
}

INLINE int64_t place_in_matrix(Format format, int64_t inputs, uint64_t output, uint64_t input) {
    int64_t chunk = output / PANEL * divide_up(inputs, SIDE) + input / SIDE;
    int64_t square = chunk * 2 + output / SIDE % 2;
    return square * SIDE * SIDE + place_in_square(format, input % SIDE, output % SIDE);
}

/* Copies plain rows of the same format into a matrix, from its output `first` on. */
typedef struct {
    char *matrix;
    const char *values;
    int64_t format, inputs, first;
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
            char *to = args->matrix + place_in_matrix(format, inputs, args->first + row, chunk) * size;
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

static void pack_matrix(Team *team, const void *arguments, int64_t rows) {
    team_run(team, pack_task, &(PackJob){arguments, rows}, divide_up(rows, PANEL));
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
    for (int64_t input = 0; input < inputs; input++) {
        int64_t place = place_in_matrix(own.format, inputs, token % PANEL, input);
        args->out[row * inputs + input] = own.format == INT8
                                              ? int8_weight(own.data, own.scales, token % PANEL, input)
                                              : read_value(own.format, own.data, place);
    }
}

static void embed(Team *team, const void *arguments, int64_t rows) {
    each_row(team, embed_row, arguments, rows, SIDE * ((const Embed *)arguments)->table.inputs);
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
    const int64_t bytes = panel_bytes(matrix), square = square_bytes(own.format);
    _Alignas(64) float sums[TILE_ROWS * PANEL];
    /* With several passes, this panel is in the cache, and each pass fetches a part of the next. */
    uintptr_t ahead = (uintptr_t)own.data + (is_one_pass(rows) ? STREAM_AHEAD : bytes);
    for (int64_t first = 0; first < rows; first += step, ahead += bytes / tiles) {
        const int64_t count = lesser(step, rows - first);
        const char *activations = packed + first * packed_row_bytes(matrix);
        for (int64_t row = first; row < first + count; row++)
            prefetch_floats(out + row * matrix->outputs + panel * PANEL, PANEL);
        if (is_quantized(own.format)) {
            QuantizedTile tile = {sums, activations, own.data, own.scales, own.inputs, ahead, bytes / tiles};
            multiply_quantized(own.format, &tile, count);
        } else {
            Tile tile = {
                .out = sums,
                .out_stride = PANEL,
                .activations = activations,
                .chunks = divide_up(own.inputs, SIDE),
                .columns = {own.data, own.data + square},
                .chunk_stride = 2 * square,
                .ahead = ahead,
                .ahead_bytes = bytes / tiles,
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

static void linear(Team *team, const void *arguments, int64_t rows) {
    const Linear *args = arguments;
    LinearJob job = {args, rows, team_scratch(team, rows * packed_row_bytes(&args->matrix))};
    if (!job.packed) return;
    team_run(team, pack_tile, &job, divide_up(rows, rows_per_tile(rows)));
    team_run(team, linear_panel, &job, divide_up(args->matrix.outputs, PANEL));
}
