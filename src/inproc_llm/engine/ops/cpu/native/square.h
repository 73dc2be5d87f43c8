/* The storage unit of weights, keys and values: a square of 16 inputs by 16 outputs.
 *
 * An input's 16 outputs lie side by side, to be multiplied by one broadcast activation. In bf16,
 * inputs go in interleaved pairs, as the dot-product instruction wants them. The layout is the
 * same for every instruction set. */

#define SIDE 16
#define SIDE_VECTORS (SIDE / LANES)

typedef enum { FLOAT32, BFLOAT16, FLOAT16 } Format;

INLINE int64_t value_bytes(Format format) { return format == FLOAT32 ? 4 : 2; }
INLINE int64_t square_bytes(Format format) { return SIDE * SIDE * value_bytes(format); }

INLINE int64_t place_in_square(Format format, int64_t input, int64_t output) {
    if (format == BFLOAT16) return (input & ~1) * SIDE + output * 2 + (input & 1);
    return input * SIDE + output;
}

INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    return bits;
}

INLINE float from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, 4);
    return x;
}

INLINE float from_half(uint16_t half) {
#if LANES > 4
    return _cvtsh_ss(half);
#else
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = half & 0x7fff;
    if (rest < 0x400) return from_bits(sign | bits_of(rest * 0x1p-24f));
    return from_bits(sign | ((rest << 13) + ((rest >= 0x7c00 ? 224u : 112u) << 23)));
#endif
}

INLINE uint16_t to_half(float x) {
#if LANES > 4
    return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT);
#else
    uint32_t sign = bits_of(x) >> 16 & 0x8000, rest = bits_of(x) & 0x7fffffff;
    if (x != x) return 0x7e00;
    if (fabsf(x) >= 65520.0f) return sign | 0x7c00;
    if (fabsf(x) < 0x1p-14f) return sign | (uint32_t)rintf(fabsf(x) * 0x1p24f);
    return sign | (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
#endif
}

INLINE uint16_t to_bfloat(float x) {
    return x != x ? 0x7fc0 : (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16;
}

INLINE float read_value(Format format, const void *values, int64_t place) {
    if (format == FLOAT32) return ((const float *)values)[place];
    uint16_t value = ((const uint16_t *)values)[place];
    return format == BFLOAT16 ? from_bits((uint32_t)value << 16) : from_half(value);
}

INLINE void write_value(Format format, void *values, int64_t place, float x) {
    if (format == FLOAT32)
        ((float *)values)[place] = x;
    else
        ((uint16_t *)values)[place] = format == BFLOAT16 ? to_bfloat(x) : to_half(x);
}

/* One input's weights for LANES outputs, as floats. */
INLINE Floats widen(Format format, const char *square, int input, int output) {
    if (format == BFLOAT16) {
        Words pairs = (Words)load(square + 2 * place_in_square(format, input & ~1, output));
        return (Floats)(input & 1 ? pairs & 0xffff0000 : pairs << 16);
    }
    const char *values = square + value_bytes(format) * place_in_square(format, input, output);
    if (format == FLOAT32) return load(values);
#if LANES == 16
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)values));
#elif LANES == 8
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)values));
#else
    Floats x;
    UNROLLED for (int lane = 0; lane < LANES; lane++) x[lane] = read_value(format, values, lane);
    return x;
#endif
}
