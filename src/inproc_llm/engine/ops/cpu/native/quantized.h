/* The product of a few rows with a panel of int8 or MXFP4 weights.
 *
 * Codes are widened to 16 bits in registers and meet activations that were rounded to 16 bits,
 * with a scale for each row and group. A group's sum is then an exact integer, and widening costs
 * little enough for decoding to stay bound by memory.
 *
 * Codes lie as [column][panel][piece][output], and scales as [column][panel][group][output]. A piece
 * is as in a plain row: 2 int8 codes, or 8 of MXFP4. Inputs are padded with zeros to whole chunks. */

enum { INT8 = FLOAT16 + 1, MXFP4 };

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef int16_t HalfShorts __attribute__((vector_size(2 * LANES)));

INLINE int is_quantized(int64_t format) { return format >= INT8; }
INLINE int64_t group_inputs(int64_t format) { return format == INT8 ? 128 : 32; }
INLINE int64_t piece_inputs(int64_t format) { return format == INT8 ? 2 : 8; }
INLINE int64_t piece_bytes(int64_t format) { return format == INT8 ? 2 : 4; }
INLINE int64_t scale_bytes(int64_t format) { return format == INT8 ? 4 : 1; }

INLINE int64_t column_code_bytes(int64_t format, int64_t inputs) {
    return round_up(inputs, SIDE) / piece_inputs(format) * piece_bytes(format) * SIDE;
}

INLINE int64_t column_scale_bytes(int64_t format, int64_t inputs) {
    return divide_up(inputs, group_inputs(format)) * scale_bytes(format) * SIDE;
}

/* Copies plain rows of codes or scales into columns, from the output `first` on. */
typedef struct {
    char *columns;
    const char *values;
    int64_t panels, pieces, piece_bytes, first;
} PackPieces;

INLINE void copy_pieces(const PackPieces *args, int64_t row, int size) {
    const int64_t output = args->first + row, pieces = args->pieces;
    const char *from = args->values + row * pieces * size;
    char *to = args->columns + (column_number(args->panels, output) * pieces * SIDE + output % SIDE) * size;
    for (int64_t n = 0; n < pieces; n++) memcpy(to + n * SIDE * size, from + n * size, size);
}

static void pack_pieces_row(const void *arguments, int64_t row, Worker *worker) {
    const PackPieces *args = arguments;
    if (args->piece_bytes == 1) copy_pieces(args, row, 1);
    if (args->piece_bytes == 2) copy_pieces(args, row, 2);
    if (args->piece_bytes == 4) copy_pieces(args, row, 4);
}

static void pack_pieces(ThreadPool *pool, const void *arguments, int64_t rows) {
    each_row(pool, pack_pieces_row, arguments, rows, TASK_VALUES / PANEL);
}

/* One weight of an int8 column. */
INLINE float int8_weight(const char *codes, const char *scales, uint64_t output, uint64_t input) {
    int8_t code = codes[(input / 2 * SIDE + output) * 2 + input % 2];
    return code * ((const float *)scales)[input / group_inputs(INT8) * SIDE + output];
}

/* A tile's activations are [chunk][row][input] in 16 bits, and then [group][row] scales. */
INLINE int64_t rounded_row_bytes(int64_t format, int64_t inputs) {
    return 2 * round_up(inputs, SIDE) + 4 * divide_up(inputs, group_inputs(format));
}

/* Each half of an MXFP4 piece yields its codes in turn, so input n is paired with n + 4. */
INLINE void pair_for_mxfp4(int16_t *chunk) {
    int16_t plain[SIDE];
    memcpy(plain, chunk, sizeof plain);
    UNROLLED for (int n = 0; n < SIDE; n++) chunk[n] = plain[(n & 8) + n % 8 / 2 + n % 2 * 4];
}

static void round_row(int64_t format, char *packed, int64_t rows, int64_t row, const float *x,
                      int64_t inputs) {
    const int64_t padded = round_up(inputs, SIDE), size = group_inputs(format);
    float *scale = (float *)(packed + 2 * padded * rows) + row;
    for (int64_t begin = 0; begin < inputs; begin += size, scale += rows) {
        const int64_t end = lesser(begin + size, padded);
        Floats most = splat(1e-30f), nans = splat(0);
        for (int64_t n = begin; n < lesser(end, inputs); n += LANES) {
            Floats value = load_upto(x + n, inputs - n, 0);
            most = maximum(maximum(value, -value), most);
            nans += value * 0.0f;
        }
        const float step = lane_max(most) / INT16_MAX, inverse = 1 / step;
        /* An integer cannot hold NaN, so the scale carries it. MXFP4 codes are widened doubled. */
        *scale = (format == MXFP4 ? step / 2 : step) + lane_sum(nans);
        for (int64_t first = begin; first < end; first += SIDE) {
            int16_t *chunk = (int16_t *)packed + first * rows + row * SIDE;
            UNROLLED for (int n = 0; n < SIDE; n += LANES) {
                Floats value = load_upto(x + lesser(first + n, inputs), inputs - first - n, 0);
                /* Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits. */
                Ints whole = (Ints)(value * inverse + 12582912.0f);
                HalfShorts rounded = __builtin_convertvector(whole, HalfShorts);
                memcpy(chunk + n, &rounded, sizeof rounded);
            }
            if (format == MXFP4) pair_for_mxfp4(chunk);
        }
    }
}

/* Twice the E2M1 number in the low four bits of each lane. */
INLINE Shorts doubled_e2m1(Shorts codes) {
#define DOUBLED 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12
#if LANES == 16
    return (Shorts)_mm512_permutexvar_epi16((__m512i)codes, (__m512i)(Shorts){DOUBLED, DOUBLED});
#elif LANES == 8
    __m256i table = _mm256_setr_epi8(DOUBLED, DOUBLED);
    return (Shorts)_mm256_shuffle_epi8(table, (__m256i)((codes & 15) << 8)) >> 8;
#else
    Shorts level = codes & 7, negative = (codes & 8) != 0;
    level += ((level > 4) & (level - 4)) + ((level == 7) & 2);
    return (level ^ negative) - negative;
#endif
#undef DOUBLED
}

/* One pair of codes from each of LANES pieces. */
INLINE Shorts widen_pairs(int format, const char *pieces, int pair) {
    if (format == MXFP4) return doubled_e2m1((Shorts)load(pieces) >> 4 * pair);
#if LANES == 16
    return (Shorts)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)pieces));
#elif LANES == 8
    return (Shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)pieces));
#else
    int8_t __attribute__((vector_size(2 * LANES))) codes;
    memcpy(&codes, pieces, sizeof codes);
    return __builtin_convertvector(codes, Shorts);
#endif
}

INLINE Floats widen_scales(int format, const char *scales) {
    if (format == INT8) return load(scales);
#if LANES == 16
    Words exponents = (Words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)scales));
#elif LANES == 8
    Words exponents = (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)scales));
#else
    Words exponents;
    UNROLLED for (int lane = 0; lane < LANES; lane++) exponents[lane] = (uint8_t)scales[lane];
#endif
    return (Floats)(exponents << 23);
}

/* Adds to each sum its two codes times the two activations in `pair`. */
INLINE Ints add_pair_products(Ints sums, Shorts codes, int32_t pair) {
#if LANES == 16
    return (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)codes, _mm512_set1_epi32(pair));
#elif LANES == 8
    Ints products = (Ints)_mm256_madd_epi16((__m256i)codes, _mm256_set1_epi32(pair));
    /* As in `accumulate`: GCC would reorder the additions, and spill. */
    __asm__ volatile("vpaddd %1, %0, %0" : "+x"(sums) : "x"(products));
    return sums;
#else
    return sums + ((Ints)((Words)codes << 16) >> 16) * (int16_t)pair +
           ((Ints)codes >> 16) * (pair >> 16);
#endif
}

typedef struct {
    float *out; /* PANEL sums for each row */
    const char *activations, *codes[2], *scales[2];
    int64_t inputs;
    Prefetch ahead;
} QuantizedTile;

#define SCALES_AHEAD 256

INLINE void multiply_codes(const QuantizedTile *tile, int format, int rows, int first, int columns) {
    const int vectors = columns * SIDE_VECTORS, pairs = piece_inputs(format) / 2;
    const int piece_size = SIDE * piece_bytes(format), line_pieces = 64 / piece_size;
    const int lines = SIDE / piece_inputs(format) / line_pieces; /* Of a column, in a chunk. */
    const int64_t chunks = divide_up(tile->inputs, SIDE), group = group_inputs(format) / SIDE;
    Pacer pacer = new_pacer(tile->ahead, first, 2 / columns, chunks * lines);
    const char *activations = tile->activations;
    const float *row_scales = (const float *)(activations + chunks * rows * 2 * SIDE);
    const char *codes[2] = {tile->codes[first], tile->codes[1]};
    const char *scales[2] = {tile->scales[first], tile->scales[1]};
    float *out = tile->out + first * SIDE;

    for (int64_t begin = 0; begin < chunks; begin += group) {
        Ints sums[TILE_SUMS];
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int v = 0; v < vectors; v++) sums[row * vectors + v] = (Ints){0};
        for (int64_t left = lesser(group, chunks - begin); left; left--, activations += rows * 2 * SIDE) {
            _Pragma("GCC unroll 1") for (int line = 0; line < lines; line++) {
                prefetch_next(&pacer);
                UNROLLED for (int pair = 0; pair < line_pieces * pairs; pair++) {
                    Shorts weights[2 * SIDE_VECTORS];
                    UNROLLED for (int v = 0; v < vectors; v++) {
                        const char *piece = codes[v / SIDE_VECTORS] + pair / pairs * piece_size;
                        piece += v % SIDE_VECTORS * LANES * piece_bytes(format);
                        weights[v] = widen_pairs(format, piece, pair % pairs);
                    }
                    UNROLLED for (int row = 0; row < rows; row++) {
                        int32_t x;
                        memcpy(&x, activations + row * 2 * SIDE + 4 * (line * line_pieces * pairs + pair), 4);
                        UNROLLED for (int v = 0; v < vectors; v++)
                            sums[row * vectors + v] =
                                add_pair_products(sums[row * vectors + v], weights[v], x);
                    }
                }
                UNROLLED for (int column = 0; column < columns; column++) codes[column] += 64;
            }
        }
        UNROLLED for (int v = 0; v < vectors; v++) {
            const char *own = scales[v / SIDE_VECTORS] + v % SIDE_VECTORS * LANES * scale_bytes(format);
            Floats scale = widen_scales(format, own);
            UNROLLED for (int row = 0; row < rows; row++) {
                float *total = out + row * PANEL + v * LANES;
                Floats sum = __builtin_convertvector(sums[row * vectors + v], Floats);
                store(total, fused(sum * scale, splat(row_scales[row]), load(total)));
            }
        }
        UNROLLED for (int column = 0; column < columns; column++) {
            __builtin_prefetch(scales[column] + SCALES_AHEAD);
            scales[column] += SIDE * scale_bytes(format);
        }
        row_scales += rows;
    }
}

INLINE void multiply_code_rows(const QuantizedTile *tile, int format, int rows) {
    memset(tile->out, 0, 4 * rows * PANEL);
    if (is_one_pass(rows)) return multiply_codes(tile, format, rows, 0, 2);
    _Pragma("GCC unroll 1") for (int column = 0; column < 2; column++)
        multiply_codes(tile, format, rows, column, 1);
}

/* `rows` is from 1 to TILE_ROWS. */
__attribute__((noinline)) static void multiply_quantized(int64_t format, const QuantizedTile *tile,
                                                         int64_t rows) {
    if (format == INT8) WITH_CONSTANT_ROWS(rows, multiply_code_rows, tile, INT8)
    if (format == MXFP4) WITH_CONSTANT_ROWS(rows, multiply_code_rows, tile, MXFP4)
}
