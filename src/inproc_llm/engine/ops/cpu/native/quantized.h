/* The product of a few rows with a panel of quantised weights.
 *
 * There are three kinds of arithmetic: on bytes, on 16-bit integers and on floats. A few rows unpack
 * the codes in registers, which costs little enough for decoding to stay bound by memory. For more
 * rows they are unpacked once, into the cache. The sums are the same either way. */

/* Adds a step's codes times its activations `x` to each sum.
 *
 * Without VNNI, bytes are summed in two halves of 16 bits, which wrap around. They end up right,
 * because a span is short enough for the sums of its centred codes to fit. */
INLINE Words add_products(Codes arithmetic, Words sums, Words codes, Words x) {
    if (arithmetic == FLOATS) return (Words)accumulate((Floats)codes, (Floats)x, (Floats)sums);
#if LANES == 16
    if (arithmetic == BYTES) return (Words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)x);
    return (Words)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)codes, (__m512i)x);
#elif LANES == 8
    /* As in `accumulate`: GCC would reorder the additions, and spill. */
    const __m256i a = (__m256i)codes, b = (__m256i)x;
    if (arithmetic == BYTES)
        __asm__ volatile("vpaddw %1, %0, %0" : "+x"(sums) : "x"(_mm256_maddubs_epi16(a, b)));
    else
        __asm__ volatile("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16(a, b)));
    return sums;
#else
    if (arithmetic == SHORTS)
        return sums + (Words)(((Ints)(codes << 16) >> 16) * ((Ints)(x << 16) >> 16)) +
               (Words)(((Ints)codes >> 16) * ((Ints)x >> 16));
    const UnsignedShorts pairs = (UnsignedShorts)codes;
    const Shorts even = (Shorts)((UnsignedShorts)x << 8) >> 8, odd = (Shorts)x >> 8;
    return (Words)((UnsignedShorts)sums + (pairs & 255) * (UnsignedShorts)even +
                   (pairs >> 8) * (UnsignedShorts)odd);
#endif
}

INLINE Floats finish_sums(Codes arithmetic, Words sums) {
    if (arithmetic == FLOATS) return (Floats)sums;
    if (arithmetic == SHORTS || LANES == 16) return as_floats((Ints)sums);
#if LANES == 8
    return as_floats((Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)));
#else
    return as_floats(((Ints)(sums << 16) >> 16) + ((Ints)sums >> 16));
#endif
}

INLINE Words repeat_word(const void *from) {
    uint32_t word;
    memcpy(&word, from, 4);
    return word + (Words){0};
}

/* Short of registers, GCC would load a vector again for every row. */
INLINE Words in_register(Words x) {
#if LANES == 8
    __asm__ volatile("" : "+x"(x));
#endif
    return x;
}

typedef struct {
    const Quantization *format;
    int64_t inputs;
    Codes codes; /* The format's, or what they have been unpacked to. */
    const char *columns[2];
    const float *scales[2], *shifts[2];
    float *out; /* PANEL sums for each row */
    const char *activations;
    Prefetch ahead;
} QuantizedTile;

INLINE const Span *tile_spans(const QuantizedTile *tile, int rows) {
    const int64_t row_bytes = divide_up(tile->inputs, SIDE) * chunk_row_bytes(tile->format->arithmetic);
    return (const Span *)(tile->activations + rows * row_bytes);
}

/* From a span's number to its group's. */
INLINE int group_shift(const Quantization *format) {
    return __builtin_ctz(format->group) - __builtin_ctz(format->span);
}

INLINE void multiply_codes(const QuantizedTile *tile, Codes codes, int rows, int first, int columns) {
    const Codes arithmetic = unpacked(codes);
    const int vectors = columns * SIDE_VECTORS, stride_bytes = chunk_bytes(codes) / chunk_strides(codes);
    const int prefetches = is_packed(codes) ? stride_bytes * columns / 128 + 1 : 1; /* Scales need the 1. */
    const int64_t strides = divide_up(tile->inputs, SIDE) * chunk_strides(codes);
    const int64_t in_span = tile->format->span / SIDE * chunk_strides(codes);
    const int shift = group_shift(tile->format);
    const Levels levels = load_levels(tile->format);
    Pacer pacer = new_pacer(tile->ahead, first, 2 / columns, strides * prefetches);
    const char *activations = tile->activations, *next[2] = {tile->columns[first], tile->columns[1]};
    const float *scales[2] = {tile->scales[first], tile->scales[1]};
    const Span *spans = tile_spans(tile, rows);
    float *out = tile->out + first * SIDE;

    for (int64_t span = 0, left = strides; left > 0; span++, spans += rows, left -= in_span) {
        Words sums[TILE_SUMS];
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[row * vectors + v] = arithmetic == BYTES ? repeat_word(&spans[row].start) : (Words){0};
        int64_t count = lesser(in_span, left);
        _Pragma("GCC unroll 1") do {
            UNROLLED for (int n = 0; n < prefetches; n++) prefetch_next(&pacer);
            UNROLLED for (int step = 0; step < STRIDE_STEPS; step++) {
                Words weights[2 * SIDE_VECTORS];
                UNROLLED for (int v = 0; v < vectors; v++) {
                    weights[v] = read_codes(codes, &levels, next[v / SIDE_VECTORS], step,
                                            v % SIDE_VECTORS * LANES);
                    if (rows > 1) weights[v] = in_register(weights[v]);
                }
                UNROLLED for (int row = 0; row < rows; row++) {
                    const Words x = repeat_word(activations + row * STRIDE_ROW_BYTES + 4 * step);
                    UNROLLED for (int v = 0; v < vectors; v++)
                        sums[row * vectors + v] =
                            add_products(arithmetic, sums[row * vectors + v], weights[v], x);
                }
            }
            UNROLLED for (int column = 0; column < columns; column++) next[column] += stride_bytes;
            activations += rows * STRIDE_ROW_BYTES;
            /* Hides the pointers from the compiler, which would compute them anew after the loop. */
            __asm__("" : "+r"(activations), "+r"(next[0]), "+r"(pacer.next));
            if (columns == 2) __asm__("" : "+r"(next[1]));
        } while (--count);
        const int64_t group = (span >> shift) * SIDE;
        /* Keeps the totals where they are: the compiler would move them to its stack. */
        if (rows > 1) __asm__ volatile("" ::: "memory");
        UNROLLED for (int row = 0; row < rows; row++) {
            const Floats row_scale = splat(spans[row].scale);
            UNROLLED for (int v = 0; v < vectors; v++) {
                const Floats scale = load(scales[v / SIDE_VECTORS] + group + v % SIDE_VECTORS * LANES);
                const Floats sum = finish_sums(arithmetic, sums[row * vectors + v]);
                float *total = out + row * PANEL + v * LANES;
                store(total, fused(sum * scale, row_scale, load(total)));
            }
        }
    }
}

/* Whether so many rows read these codes as they are, with no pass that unpacks them first. */
INLINE int reads_directly(Codes codes, int64_t rows) {
    return !is_packed(codes) || codes == INT8 || rows <= (LANES > 4 ? TILE_ROWS : 1);
}

/* The form in which a product with so many rows reads the codes. */
INLINE Codes codes_for_rows(const Quantization *format, int64_t rows) {
    const Codes codes = format->codes, arithmetic = format->arithmetic;
    return unpacked(codes) == arithmetic && reads_directly(codes, rows) ? codes : arithmetic;
}

/* Takes both columns if `is_one_pass(rows)`, and else only `first`. */
INLINE void multiply_code_rows(const QuantizedTile *tile, Codes codes, int first, int rows) {
    if (!reads_directly(codes, rows)) return;
    multiply_codes(tile, codes, rows, is_one_pass(rows) ? 0 : first, is_one_pass(rows) ? 2 : 1);
}

/* Starts the sums with each span's shift times the sum of its activations. */
INLINE void multiply_shifts(const QuantizedTile *tile, int first, int rows) {
    const int vectors = (is_one_pass(rows) ? 2 : 1) * SIDE_VECTORS;
    const int64_t count = divide_up(tile->inputs, tile->format->span), shift = group_shift(tile->format);
    const Span *spans = tile_spans(tile, rows);
    Floats sums[TILE_SUMS];
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[row * vectors + v] = splat(0);
    for (int64_t span = 0; span < count; span++, spans += rows) {
        Floats shifts[2 * SIDE_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++)
            shifts[v] = load(tile->shifts[first + v / SIDE_VECTORS] + (span >> shift) * SIDE +
                             v % SIDE_VECTORS * LANES);
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[row * vectors + v] =
                    accumulate(shifts[v], splat(spans[row].sum), sums[row * vectors + v]);
    }
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < vectors; v++)
            store(tile->out + row * PANEL + first * SIDE + v * LANES, sums[row * vectors + v]);
}

/* A function for each kind of codes, so that the compiler allocates registers for each alone. */
#define DEFINE_PRODUCT(name, codes) \
    __attribute__((noinline)) static void name(const QuantizedTile *tile, int first, int64_t rows) { \
        WITH_CONSTANT_ROWS(rows, multiply_code_rows, tile, codes, first) \
    }
DEFINE_PRODUCT(multiply_bytes, BYTES)
DEFINE_PRODUCT(multiply_shorts, SHORTS)
DEFINE_PRODUCT(multiply_floats, FLOATS)
DEFINE_PRODUCT(multiply_int4, INT4)
DEFINE_PRODUCT(multiply_int5, INT5)
DEFINE_PRODUCT(multiply_int6, INT6)
DEFINE_PRODUCT(multiply_int8, INT8)
DEFINE_PRODUCT(multiply_table, TABLE)
DEFINE_PRODUCT(multiply_e4m3, E4M3)

/* `rows` is from 1 to TILE_ROWS. */
static void multiply_quantized(const QuantizedTile *tile, int64_t rows) {
    static void (*const products[])(const QuantizedTile *, int, int64_t) = {
        [BYTES] = multiply_bytes, [SHORTS] = multiply_shorts, [FLOATS] = multiply_floats,
        [INT4] = multiply_int4,   [INT5] = multiply_int5,     [INT6] = multiply_int6,
        [INT8] = multiply_int8,   [TABLE] = multiply_table,   [E4M3] = multiply_e4m3,
    };
    if (!has_offsets(tile->format)) memset(tile->out, 0, 4 * rows * PANEL);
    for (int first = 0; first < (is_one_pass(rows) ? 1 : 2); first++) {
        if (has_offsets(tile->format)) WITH_CONSTANT_ROWS(rows, multiply_shifts, tile, first)
        products[tile->codes](tile, first, rows);
    }
}

/* Unpacks the scales of a panel's first `count` columns into the worker's scratch, and their codes
 * too unless they are wanted as they are stored. Returns 0 if there is no memory. */
static int unpack_panel(QuantizedTile *tile, const char *const *columns, int count, Worker *worker) {
    const Quantization *format = tile->format;
    const int64_t chunks = divide_up(tile->inputs, SIDE);
    const int64_t scales = divide_up(tile->inputs, format->group) * SIDE;
    const int64_t code_bytes = is_packed(tile->codes) ? 0 : chunks * chunk_bytes(tile->codes);
    char *scratch = worker_scratch(worker, count * (8 * scales + code_bytes));
    if (!scratch) return 0;
    for (int n = 0; n < count; n++, scratch += 8 * scales + code_bytes) {
        float *own = (float *)(scratch + code_bytes);
        unpack_scales(format, columns[n], tile->inputs, own, own + scales);
        if (code_bytes) unpack_column(format, tile->codes, columns[n], chunks, scratch);
        tile->scales[n] = own;
        tile->shifts[n] = own + scales;
        tile->columns[n] = code_bytes ? scratch : columns[n] + format->codes_start;
    }
    return 1;
}

/* The weights of one output of a column. */
static void dequantize_output(const Quantization *format, const char *column, int64_t inputs, int output,
                              float *weights, Worker *worker) {
    QuantizedTile tile = {.format = format, .inputs = inputs, .codes = FLOATS};
    if (!unpack_panel(&tile, &column, 1, worker)) return;
    const float *values = (const float *)tile.columns[0] + output;
    for (int64_t input = 0, n = output; input < inputs; n += SIDE) {
        const float scale = tile.scales[0][n], shift = has_offsets(format) ? tile.shifts[0][n] : 0;
        for (const int64_t end = lesser(input + format->group, inputs); input < end; input++)
            weights[input] = values[input * SIDE] * scale + shift;
    }
}
