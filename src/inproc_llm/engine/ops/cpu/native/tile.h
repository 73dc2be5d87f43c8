/* The one matrix product behind linear layers and attention: a few rows times two columns of
 * squares, with every sum in a register from the first input to the last. */

#define PANEL (2 * SIDE)

/* Where an output's column is among a matrix's: all the left ones come before all the right. */
INLINE int64_t column_number(int64_t panels, uint64_t output) {
    return output / SIDE % 2 * panels + output / PANEL;
}

/* Activations are packed as [chunk of SIDE inputs][row][input]: in bf16 where the machine has a
 * bf16 dot product, else as floats. */
INLINE int uses_bf16_dot(Format format) { return LANES == 16 && format == BFLOAT16; }
INLINE int64_t packed_chunk_bytes(Format format) { return SIDE * (uses_bf16_dot(format) ? 2 : 4); }

/* Packs LANES activations of one row, from an `input` that is a multiple of LANES. */
INLINE void pack_activations(Format format, char *packed, int64_t rows, int64_t row, int64_t input,
                             Floats x) {
    char *chunk = packed + (input / SIDE * rows + row) * packed_chunk_bytes(format);
#if LANES == 16
    if (uses_bf16_dot(format))
        return _mm256_storeu_si256((__m256i *)chunk, (__m256i)_mm512_cvtneps_pbh(x));
#endif
    store(chunk + input % SIDE * 4, x);
}

/* Packs a whole row, with zeros after its last input. */
INLINE void pack_row(Format format, char *packed, int64_t rows, int64_t row, const float *x,
                     int64_t inputs) {
    for (int64_t input = 0; input < round_up(inputs, SIDE); input += LANES) {
        Floats values = load_upto(x + lesser(input, inputs), inputs - input, 0);
        pack_activations(format, packed, rows, row, input, values);
    }
}

/* A tile's rows lie far apart, so its stores would each wait for a cache line. */
INLINE void prefetch_floats(const float *x, int64_t count) {
    for (int64_t n = 0; n < count; n += 16) __builtin_prefetch((const void *)((uintptr_t)x + 4 * n), 1);
}

/* Memory to prefetch during a tile, at an even pace: so many bytes from each of two places. */
typedef struct {
    uintptr_t places[2];
    int64_t bytes;
} Prefetch;

/* One pass's share of a prefetch, in `steps`. */
typedef struct {
    uintptr_t next, gap;
    int64_t pace;
} Pacer;

INLINE Pacer new_pacer(Prefetch ahead, int pass, int passes, int64_t steps) {
    return (Pacer){ahead.places[0] + pass * ahead.bytes / passes, ahead.places[1] - ahead.places[0],
                   divide_up(ahead.bytes, steps * passes)};
}

INLINE void prefetch_next(Pacer *pacer) {
    __builtin_prefetch((const void *)pacer->next);
    __builtin_prefetch((const void *)(pacer->next + pacer->gap));
    pacer->next += pacer->pace;
}

typedef struct {
    float *out; /* PANEL sums for each row */
    int64_t out_stride;
    const char *activations;
    int64_t chunks;
    const char *columns[2]; /* Each column's first square. */
    int64_t chunk_stride;   /* Bytes from one chunk's square to the next, */
    const int64_t *offsets; /* or, if this is set, from the first to each. */
    Prefetch ahead;         /* With offsets, the squares OFFSETS_AHEAD chunks on are prefetched. */
} Tile;

#define OFFSETS_AHEAD 4

/* As `fused`, with the sum kept in its register: left to itself, GCC spills a full AVX2 tile. */
INLINE Floats accumulate(Floats a, Floats b, Floats sum) {
#if LANES == 8
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#else
    return fused(a, b, sum);
#endif
}

/* Sums that fit in registers beside the operands. */
#define TILE_SUMS (LANES == 16 ? 24 : 12)

/* Whether these rows take both columns at once. Else they take one, and then the other. */
INLINE int is_one_pass(int64_t rows) { return rows <= (LANES == 16 ? 12 : LANES == 8 ? 2 : 1); }

INLINE void multiply_columns(const Tile *tile, Format format, int rows, int first, int columns) {
    const int vectors = columns * SIDE_VECTORS;
    const int step = format == FLOAT32 ? 1 : 2; /* Inputs in a cache line of a square. */
    const int64_t row_bytes = packed_chunk_bytes(format);
    Pacer pacer = new_pacer(tile->ahead, first, 2 / columns, tile->chunks * (SIDE / step));
    const char *activations = tile->activations;

    Floats sums[TILE_SUMS];
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[row * vectors + v] = splat(0);

    for (int64_t chunk = 0; chunk < tile->chunks; chunk++, activations += rows * row_bytes) {
        int64_t offset = tile->offsets ? tile->offsets[chunk] : chunk * tile->chunk_stride;
        if (tile->offsets)
            pacer = (Pacer){(uintptr_t)tile->columns[0] + tile->offsets[chunk + OFFSETS_AHEAD],
                            tile->columns[1] - tile->columns[0], 64};
        const char *squares[2] = {tile->columns[first] + offset, tile->columns[1] + offset};
        _Pragma("GCC unroll 1") for (int line = 0; line < SIDE / step; line++) {
            prefetch_next(&pacer);
#if LANES == 16
            if (uses_bf16_dot(format)) {
                __m512bh left = (__m512bh)load(squares[0] + 64 * line);
                __m512bh right = (__m512bh)load(squares[1] + 64 * line);
                UNROLLED for (int row = 0; row < rows; row++) {
                    int32_t pair;
                    memcpy(&pair, activations + row * row_bytes + 4 * line, 4);
                    __m512bh x = (__m512bh)_mm512_set1_epi32(pair);
                    sums[2 * row] = _mm512_dpbf16_ps(sums[2 * row], left, x);
                    sums[2 * row + 1] = _mm512_dpbf16_ps(sums[2 * row + 1], right, x);
                }
                continue;
            }
#endif
            UNROLLED for (int input = 0; input < step; input++) {
                Floats weights[2 * SIDE_VECTORS];
                /* Makes the compiler load a bf16 pair again, not hold it and spill a sum. */
                if (LANES < 16) __asm__ volatile("" ::: "memory");
                UNROLLED for (int v = 0; v < vectors; v++) {
                    const char *inputs = squares[v / SIDE_VECTORS] + 64 * line;
                    weights[v] = widen(format, inputs, input, v % SIDE_VECTORS * LANES);
                }
                UNROLLED for (int row = 0; row < rows; row++) {
                    Floats x = splat(((const float *)activations)[row * SIDE + line * step + input]);
                    UNROLLED for (int v = 0; v < vectors; v++)
                        sums[row * vectors + v] = accumulate(weights[v], x, sums[row * vectors + v]);
                }
            }
        }
    }
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < vectors; v++)
            store(tile->out + row * tile->out_stride + first * SIDE + v * LANES,
                  sums[row * vectors + v]);
}

INLINE void multiply_rows(const Tile *tile, Format format, int rows) {
    if (is_one_pass(rows)) return multiply_columns(tile, format, rows, 0, 2);
    _Pragma("GCC unroll 1") for (int column = 0; column < 2; column++)
        multiply_columns(tile, format, rows, column, 1);
}

/* Calls `function(..., rows)` with `rows` as a constant, so that its sums can live in registers. */
#define TILE_CASE(rows, function, ...) \
    case rows: \
        if (rows <= TILE_ROWS) function(__VA_ARGS__, rows <= TILE_ROWS ? rows : 1); \
        break;
#define WITH_CONSTANT_ROWS(rows, ...) \
    switch (rows) { \
        TILE_CASE(1, __VA_ARGS__) TILE_CASE(2, __VA_ARGS__) TILE_CASE(3, __VA_ARGS__) \
        TILE_CASE(4, __VA_ARGS__) TILE_CASE(5, __VA_ARGS__) TILE_CASE(6, __VA_ARGS__) \
        TILE_CASE(7, __VA_ARGS__) TILE_CASE(8, __VA_ARGS__) TILE_CASE(9, __VA_ARGS__) \
        TILE_CASE(10, __VA_ARGS__) TILE_CASE(11, __VA_ARGS__) TILE_CASE(12, __VA_ARGS__) \
    }

/* Calls `function(format, ...)` with `format` as a constant. */
#define WITH_CONSTANT_FORMAT(format, function, ...) \
    switch (format) { \
    case FLOAT32: function(FLOAT32, __VA_ARGS__); break; \
    case BFLOAT16: function(BFLOAT16, __VA_ARGS__); break; \
    case FLOAT16: function(FLOAT16, __VA_ARGS__); break; \
    }

INLINE void multiply_format(Format format, const Tile *tile, int64_t rows) {
    WITH_CONSTANT_ROWS(rows, multiply_rows, tile, format)
}

/* `rows` is from 1 to TILE_ROWS. */
__attribute__((noinline)) static void multiply_tile(Format format, const Tile *tile, int64_t rows) {
    WITH_CONSTANT_FORMAT(format, multiply_format, tile, rows)
}

/* Rows for each tile, when `rows` are split evenly: a tile of one or two rows runs poorly. */
INLINE int64_t rows_per_tile(int64_t rows) { return divide_up(rows, divide_up(rows, TILE_ROWS)); }
