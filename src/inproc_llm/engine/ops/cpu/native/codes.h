/* How a quantised matrix is stored, and how its codes and scales are read into vectors.
 *
 * A column of 16 outputs has its scales, each kind as [group or block][output], and then its codes
 * as [chunk of 16 inputs][piece][output], so it is one stream. A piece is as in a plain row: one
 * 8-bit float, two int8 codes, or the low four bits of eight codes. The higher bits of a chunk's
 * codes follow as one more piece. Inputs are padded with zeros to whole chunks. */

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * LANES)));

/* The first three are what codes are unpacked to, and so also name the three kinds of arithmetic. */
typedef enum { BYTES, SHORTS, FLOATS, INT4, INT5, INT6, INT8, TABLE, E4M3 } Codes;
typedef enum {
    SCALE_FLOAT32, SCALE_BFLOAT16, SCALE_FLOAT16, SCALE_E4M3, SCALE_INT8, SCALE_EXPONENT, SCALE_UINT8,
    NO_SCALE,
} ScaleType;

/* One kind of scale in a column. */
typedef struct {
    int32_t type, start;
} Section;

/* Made by `Quantization` in quantized.py. */
typedef struct {
    int32_t codes, arithmetic;
    int32_t group, span; /* A span is the inputs that are summed before any scale is applied. */
    Section scales, offsets, blocks, block_offsets;
    int32_t codes_start, column_bytes;
    float table[16];
    int16_t levels[16]; /* The table as multiples of `unit`. */
    float unit;
} Quantization;

INLINE int code_bits(Codes codes) {
    static const int bits[] = {[BYTES] = 8, [SHORTS] = 16, [FLOATS] = 32, [INT4] = 4, [INT5] = 5,
                               [INT6] = 6,  [INT8] = 8,    [TABLE] = 4,   [E4M3] = 8};
    return bits[codes];
}

INLINE int is_packed(Codes codes) { return codes > FLOATS; }
INLINE int chunk_bytes(Codes codes) { return SIDE * SIDE * code_bits(codes) / 8; }

/* What `read_codes` gives. */
INLINE Codes unpacked(Codes codes) {
    if (codes == INT8 || codes == TABLE) return SHORTS;
    return codes == E4M3 ? FLOATS : is_packed(codes) ? BYTES : codes;
}

/* A step takes as many of a chunk's inputs as fill 32 bits when they are unpacked. */
INLINE int chunk_steps(Codes codes) { return code_bits(unpacked(codes)) / 2; }

/* The kernels' loops take four steps at a time, a stride: 16 bytes of each row of activations. */
#define STRIDE_STEPS 4
#define STRIDE_ROW_BYTES 16

INLINE int chunk_strides(Codes codes) { return chunk_steps(codes) / STRIDE_STEPS; }

/* Shifting a piece of 4-bit codes gives every second or fourth. This is the input in each place. */
INLINE int input_in_place(Codes codes, int place) {
    if (codes == TABLE) return (place & 8) + place % 8 / 2 + place % 2 * 4;
    return unpacked(codes) == BYTES ? (place & 8) + place % 8 / 4 + place % 4 * 2 : place;
}

/* 2 * LANES bytes, each in 16 bits. */
INLINE Shorts widen_to_shorts(const char *bytes, int is_signed) {
#if LANES == 16
    __m256i x = _mm256_loadu_si256((const __m256i *)bytes);
    return (Shorts)(is_signed ? _mm512_cvtepi8_epi16(x) : _mm512_cvtepu8_epi16(x));
#elif LANES == 8
    __m128i x = _mm_loadu_si128((const __m128i *)bytes);
    return (Shorts)(is_signed ? _mm256_cvtepi8_epi16(x) : _mm256_cvtepu8_epi16(x));
#else
    int8_t __attribute__((vector_size(2 * LANES))) x;
    memcpy(&x, bytes, sizeof x);
    return __builtin_convertvector(x, Shorts) & (int16_t)(is_signed ? -1 : 255);
#endif
}

INLINE Ints widen_to_ints(const char *bytes, int is_signed) {
#if LANES == 16
    __m128i x = _mm_loadu_si128((const __m128i *)bytes);
    return (Ints)(is_signed ? _mm512_cvtepi8_epi32(x) : _mm512_cvtepu8_epi32(x));
#elif LANES == 8
    __m128i x = _mm_loadl_epi64((const __m128i *)bytes);
    return (Ints)(is_signed ? _mm256_cvtepi8_epi32(x) : _mm256_cvtepu8_epi32(x));
#else
    int8_t __attribute__((vector_size(LANES))) x;
    memcpy(&x, bytes, sizeof x);
    return __builtin_convertvector(x, Ints) & (is_signed ? -1 : 255);
#endif
}

INLINE Floats as_floats(Ints x) { return __builtin_convertvector(x, Floats); }

/* The bits of an 8-bit float, moved into a float16, stand for this much less. */
#define E4M3_UNIT 256.0f

/* LANES of 16 such floats, from number `first` on. */
INLINE Floats widen_e4m3(const char *bytes, int first) {
#if LANES > 4
    __m256i x = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)bytes)), 7);
    x = _mm256_and_si256(x, _mm256_set1_epi16(~0x4000));
#endif
#if LANES == 16
    return _mm512_cvtph_ps(x);
#elif LANES == 8
    return _mm256_cvtph_ps(first ? _mm256_extracti128_si256(x, 1) : _mm256_castsi256_si128(x));
#else
    return (Floats)((Words)widen_to_ints(bytes + first, 1) << 20 & 0x87f00000) * 0x1p112f;
#endif
}

/* A table's levels, as `look_up` wants them. */
typedef struct {
    Shorts halves[2];
} Levels;

INLINE Levels load_levels(const Quantization *format) {
    Levels levels;
#if LANES == 8
    /* The low bytes of all 16, and then the high bytes, in both halves of a vector. */
    Shorts all = (Shorts)load(format->levels);
    __m256i bytes = _mm256_packus_epi16((__m256i)(all & 255), (__m256i)((UnsignedShorts)all >> 8));
    levels.halves[0] = (Shorts)_mm256_permute4x64_epi64(bytes, 0x88);
    levels.halves[1] = (Shorts)_mm256_permute4x64_epi64(bytes, 0xdd);
#else
    for (size_t done = 0; done < sizeof levels; done += sizeof format->levels)
        memcpy((char *)&levels + done, format->levels, sizeof format->levels);
#endif
    return levels;
}

/* The levels of each piece's codes `pair` and `pair + 4`. */
INLINE Shorts look_up(const Levels *levels, Words pieces, int pair) {
#if LANES == 16
    return (Shorts)_mm512_permutexvar_epi16((__m512i)(pieces >> 4 * pair), (__m512i)levels->halves[0]);
#elif LANES == 8
#define EVEN_THEN_ODD 0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15
    const __m256i order = _mm256_setr_epi8(EVEN_THEN_ODD, EVEN_THEN_ODD);
#undef EVEN_THEN_ODD
    Words sorted = (Words)_mm256_shuffle_epi8((__m256i)pieces, order);
    __m256i codes = (__m256i)(sorted >> pair % 2 * 4 & 0x0f0f0f0f);
    __m256i low = _mm256_shuffle_epi8((__m256i)levels->halves[0], codes);
    __m256i high = _mm256_shuffle_epi8((__m256i)levels->halves[1], codes);
    return (Shorts)(pair < 2 ? _mm256_unpacklo_epi8(low, high) : _mm256_unpackhi_epi8(low, high));
#else
    Shorts found = (Shorts)(pieces >> 4 * pair) & 15;
    UNROLLED for (int n = 0; n < 2 * LANES; n++) found[n] = ((const int16_t *)levels)[found[n]];
    return found;
#endif
}

/* One step of a chunk or of a stride, unpacked, for LANES outputs from `output` on. Integers of
 * fewer than 8 bits come as their unsigned codes. */
INLINE Words read_codes(Codes codes, const Levels *levels, const char *chunk, int step, int output) {
    if (!is_packed(codes)) return (Words)load(chunk + 4 * (step * SIDE + output));
    if (codes == INT8) return (Words)widen_to_shorts(chunk + 2 * (step * SIDE + output), 1);
    if (codes == E4M3) return (Words)widen_e4m3(chunk + step * SIDE, output);
    Words pieces = (Words)load(chunk + 4 * (2 * step / chunk_steps(codes) * SIDE + output));
    if (codes == TABLE) return (Words)look_up(levels, pieces, step % 4);
    Words low = pieces >> step % 2 * 4 & 0x0f0f0f0f;
    if (codes == INT4) return low;
    const char *rest = chunk + chunk_bytes(INT4);
    if (codes == INT6) {
        Words high = (Words)load(rest + 4 * output);
        return low | ((step < 2 ? high << (4 - 2 * step) : high >> (2 * step - 4)) & 0x30303030);
    }
    Words high = (Words)widen_to_shorts(rest + 2 * output, 0);
    return low | ((high | high << 4) << (4 - step) & 0x10101010);
}

/* What is taken from an integer code to centre it on zero. */
INLINE int middle_code(Codes codes) { return 1 << (code_bits(codes) - 1); }

/* A chunk's exact values, before their scales, as [input][output]. */
INLINE void unpack_to_floats(Codes codes, const Quantization *format, const char *chunk, float *to) {
    const Codes plain = codes == TABLE ? INT4 : codes;
    const int in_step = SIDE / chunk_steps(plain), bits = 32 / in_step;
    for (int output = 0; output < SIDE; output += LANES) {
        UNROLLED for (int place = 0; place < SIDE; place++) {
            const Words step = read_codes(plain, NULL, chunk, place / in_step, output);
            const Ints code = (Ints)(step << (32 - bits - place % in_step * bits)) >> (32 - bits);
            Floats values = codes == E4M3 ? (Floats)step : as_floats(code);
            if (unpacked(codes) == BYTES) values -= (float)middle_code(codes);
            if (codes == TABLE)
                for (int lane = 0; lane < LANES; lane++) values[lane] = format->table[code[lane]];
            store(to + input_in_place(plain, place) * SIDE + output, values);
        }
    }
}

/* How far ahead of its reads a single pass over the codes prefetches. */
#define CODES_AHEAD (LANES == 16 ? 2048 : 512)

INLINE void unpack_chunks(Codes codes, const Quantization *format, Codes target, const char *column,
                          int64_t chunks, char *to) {
    const Levels levels = load_levels(format);
    const char *chunk = column + format->codes_start;
    for (; chunks; chunks--, chunk += chunk_bytes(codes), to += chunk_bytes(target)) {
        UNROLLED for (int n = 0; n < chunk_bytes(codes); n += 64) __builtin_prefetch(chunk + n + CODES_AHEAD);
        if (target == FLOATS) {
            unpack_to_floats(codes, format, chunk, (float *)to);
            continue;
        }
        UNROLLED for (int output = 0; output < SIDE; output += LANES) {
            Words steps[SIDE];
            UNROLLED for (int n = 0; n < chunk_steps(codes); n++)
                steps[n] = read_codes(codes, &levels, chunk, n, output);
            UNROLLED for (int n = 0; n < chunk_steps(codes); n++)
                store(to + 4 * (n * SIDE + output), (Floats)steps[n]);
        }
    }
}

/* Unpacks a column's codes to FLOATS, or to what `read_codes` gives. */
static void unpack_column(const Quantization *format, Codes target, const char *column, int64_t chunks,
                          char *to) {
    switch (format->codes) {
    case INT4: return unpack_chunks(INT4, format, target, column, chunks, to);
    case INT5: return unpack_chunks(INT5, format, target, column, chunks, to);
    case INT6: return unpack_chunks(INT6, format, target, column, chunks, to);
    case INT8: return unpack_chunks(INT8, format, FLOATS, column, chunks, to);
    case TABLE: return unpack_chunks(TABLE, format, target, column, chunks, to);
    case E4M3: return unpack_chunks(E4M3, format, FLOATS, column, chunks, to);
    }
}
