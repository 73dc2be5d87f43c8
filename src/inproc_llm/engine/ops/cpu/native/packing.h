/* Writing plain rows of weights, codes and scales into the columns of a matrix. */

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

/* Copies plain rows of codes, or of one kind of scale, into columns, from the output `first` on. */
typedef struct {
    char *matrix;
    const char *values;
    int64_t panels, column_bytes, first;
    int64_t start; /* Where in a column they go. */
    int64_t row_bytes, piece_bytes;
    int64_t high_bits; /* Of 5- and 6-bit codes. A row has those after all its low bits. */
} PackPieces;

/* A chunk's high bits, moved to where `read_codes` finds those of each step and byte. */
INLINE uint32_t sort_high_bits(uint32_t plain, int high_bits) {
    const int width = 2 * high_bits;
    uint32_t sorted = 0;
    UNROLLED for (int pair = 0; pair < 8; pair++)
        sorted |= (plain >> pair * width & ((1 << width) - 1)) << (pair % 4 * 2 + pair / 4) * width;
    return sorted;
}

INLINE void copy_pieces(const PackPieces *args, char *column, int output, const char *from, int size) {
    const int64_t pieces = args->row_bytes / size;
    for (int64_t n = 0; n < pieces; n++) memcpy(column + (n * SIDE + output) * size, from + n * size, size);
}

INLINE void copy_split_codes(const PackPieces *args, char *chunk, int output, const char *from,
                             int high_bits) {
    const int size = 2 * high_bits;
    const int64_t chunks = args->row_bytes / (8 + size);
    for (int64_t n = 0; n < chunks; n++, chunk += SIDE * (8 + size)) {
        UNROLLED for (int piece = 0; piece < 2; piece++)
            memcpy(chunk + 4 * (piece * SIDE + output), from + 8 * n + 4 * piece, 4);
        uint32_t high = 0;
        memcpy(&high, from + 8 * chunks + size * n, size);
        high = sort_high_bits(high, high_bits);
        memcpy(chunk + chunk_bytes(INT4) + size * output, &high, size);
    }
}

static void pack_pieces_row(const void *arguments, int64_t row, Worker *worker) {
    const PackPieces *args = arguments;
    const int64_t output = args->first + row;
    const char *from = args->values + row * args->row_bytes;
    char *to = args->matrix + column_number(args->panels, output) * args->column_bytes + args->start;
    if (args->high_bits == 1) return copy_split_codes(args, to, output % SIDE, from, 1);
    if (args->high_bits == 2) return copy_split_codes(args, to, output % SIDE, from, 2);
    if (args->piece_bytes == 1) copy_pieces(args, to, output % SIDE, from, 1);
    if (args->piece_bytes == 2) copy_pieces(args, to, output % SIDE, from, 2);
    if (args->piece_bytes == 4) copy_pieces(args, to, output % SIDE, from, 4);
}

static void pack_pieces(ThreadPool *pool, const void *arguments, int64_t rows) {
    each_row(pool, pack_pieces_row, arguments, rows, TASK_VALUES / PANEL);
}
