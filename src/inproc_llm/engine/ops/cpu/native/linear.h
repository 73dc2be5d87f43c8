/* Matrices, packed as [panel of 32 outputs][chunk of 16 inputs][2 squares], zero past their edges. */

/* How far ahead of its reads a single pass over the weights prefetches. */
#define STREAM_AHEAD 4096

INLINE int64_t panel_bytes(Format format, int64_t inputs) {
    return divide_up(inputs, SIDE) * 2 * square_bytes(format);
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
    const char *matrix;
    int64_t format, outputs, inputs;
} Embed;

static void embed_row(const void *arguments, int64_t row, Worker *worker) {
    const Embed *args = arguments;
    int64_t token = args->token_ids[row], inputs = args->inputs;
    if (token < 0 || token >= args->outputs) return worker_fail(worker, FAULT_INDEX);
    for (int64_t input = 0; input < inputs; input++) {
        int64_t place = place_in_matrix(args->format, inputs, token, input);
        args->out[row * inputs + input] = read_value(args->format, args->matrix, place);
    }
}

static void embed(Team *team, const void *arguments, int64_t rows) {
    each_row(team, embed_row, arguments, rows, SIDE * ((const Embed *)arguments)->inputs);
}

typedef struct {
    float *out;
    const float *x;
    const char *matrix;
    const float *bias;
    int64_t format, outputs, inputs;
} Linear;

typedef struct {
    Linear args;
    int64_t rows, tile_rows;
    char *packed;
    int64_t packed_row_bytes;
} LinearJob;

INLINE void pack_tile_as(Format format, const LinearJob *job, int64_t first) {
    int64_t rows = lesser(job->tile_rows, job->rows - first), inputs = job->args.inputs;
    char *packed = job->packed + first * job->packed_row_bytes;
    for (int64_t row = 0; row < rows; row++)
        pack_row(format, packed, rows, row, job->args.x + (first + row) * inputs, inputs);
}

static void pack_tile(const void *argument, int64_t index, Worker *worker) {
    const LinearJob *job = argument;
    WITH_CONSTANT_FORMAT(job->args.format, pack_tile_as, job, index * job->tile_rows)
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

static void linear_panel(const void *argument, int64_t panel, Worker *worker) {
    const LinearJob *job = argument;
    const Linear *args = &job->args;
    int64_t bytes = panel_bytes(args->format, args->inputs), square = square_bytes(args->format);
    int64_t tiles = divide_up(job->rows, job->tile_rows);
    const char *weights = args->matrix + panel * bytes;
    _Alignas(64) float sums[TILE_ROWS * PANEL];
    /* With several tiles, this panel is in the cache, and each tile fetches a part of the next. */
    Tile tile = {
        .out = sums,
        .out_stride = PANEL,
        .chunks = divide_up(args->inputs, SIDE),
        .columns = {weights, weights + square},
        .chunk_stride = 2 * square,
        .ahead = (uintptr_t)weights + (tiles == 1 ? STREAM_AHEAD : bytes),
        .ahead_bytes = bytes / tiles,
    };
    for (int64_t first = 0; first < job->rows; first += job->tile_rows) {
        int64_t rows = lesser(job->tile_rows, job->rows - first);
        tile.activations = job->packed + first * job->packed_row_bytes;
        multiply_tile(args->format, &tile, rows);
        store_panel(args->out + first * args->outputs, args->outputs, args->bias, panel, sums, rows);
        tile.ahead += tile.ahead_bytes;
    }
}

static void linear(Team *team, const void *arguments, int64_t rows) {
    LinearJob job = {.args = *(const Linear *)arguments, .rows = rows};
    job.tile_rows = rows_per_tile(rows);
    job.packed_row_bytes = divide_up(job.args.inputs, SIDE) * packed_chunk_bytes(job.args.format);
    if (!(job.packed = team_scratch(team, rows * job.packed_row_bytes))) return;
    team_run(team, pack_tile, &job, divide_up(rows, job.tile_rows));
    team_run(team, linear_panel, &job, divide_up(job.args.outputs, PANEL));
}
