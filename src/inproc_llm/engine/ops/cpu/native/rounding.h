/* Activations for a quantised product. Those that meet integers are rounded to 8 or 16 bits, with a
 * scale for each span, so that a span's sum is exact. A tile has its values as [stride][row][place],
 * and then a `Span` for each [span][row]. */

typedef struct {
    float scale;
    float sum;     /* Of the activations, for the weights' shifts. */
    int32_t start; /* What a sum starts from: it takes the middle code off unsigned bytes. */
} Span;

INLINE int64_t chunk_row_bytes(Codes arithmetic) { return SIDE * code_bits(arithmetic) / 8; }

INLINE int64_t rounded_row_bytes(const Quantization *format, int64_t inputs) {
    return divide_up(inputs, SIDE) * chunk_row_bytes(format->arithmetic) +
           divide_up(inputs, format->span) * sizeof(Span);
}

/* From the sums of the activations that meet the low and the high half of a 32-bit lane. */
INLINE int32_t start_of_sum(Codes codes, const int32_t *halves) {
    const uint32_t low = -middle_code(codes) * halves[0], high = -middle_code(codes) * halves[1];
    return LANES == 16 ? low + high : (low & 0xffff) | high << 16;
}

/* `codes` gives the arithmetic and the order of a chunk's inputs. */
INLINE void round_spans(Codes codes, const Quantization *format, char *packed, int64_t rows, int64_t row,
                        const float *x, int64_t inputs) {
    const Codes arithmetic = unpacked(codes);
    const int64_t padded = round_up(inputs, SIDE), size = format->span;
    const int64_t row_bytes = chunk_row_bytes(arithmetic);
    Span *span = (Span *)(packed + padded / SIDE * rows * row_bytes) + row;
    char *to = packed + row * STRIDE_ROW_BYTES;
    for (int64_t begin = 0; begin < inputs; begin += size, span += rows) {
        const int64_t end = lesser(begin + size, padded);
        Floats most = splat(1e-30f), sums = splat(0);
        for (int64_t n = begin; n < lesser(end, inputs); n += LANES) {
            Floats value = load_upto(x + n, inputs - n, 0);
            most = maximum(maximum(value, -value), most);
            sums += value;
        }
        const float step = lane_max(most) / (arithmetic == BYTES ? INT8_MAX : INT16_MAX);
        const float inverse = 1 / step, sum = lane_sum(sums);
        int32_t halves[2] = {0, 0};
        for (int64_t first = begin; first < end; first += SIDE) {
            int32_t whole[SIDE];
            _Alignas(4) char chunk[4 * SIDE];
            UNROLLED for (int n = 0; n < SIDE; n += LANES) {
                Floats value = load_upto(x + lesser(first + n, inputs), inputs - first - n, 0);
                if (arithmetic == FLOATS) store(chunk + 4 * n, value);
                /* Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits. */
                store(whole + n, value * inverse + 12582912.0f);
            }
            UNROLLED for (int place = 0; place < SIDE; place++) {
                const int32_t value = whole[input_in_place(codes, place)];
                if (arithmetic == SHORTS) ((int16_t *)chunk)[place] = value;
                if (arithmetic == BYTES) halves[place % 4 / 2] += ((int8_t *)chunk)[place] = value;
            }
            UNROLLED for (int n = 0; n < row_bytes; n += STRIDE_ROW_BYTES, to += rows * STRIDE_ROW_BYTES)
                memcpy(to, chunk + n, STRIDE_ROW_BYTES);
        }
        /* An integer cannot hold NaN, so the scale carries it. */
        const float scale = arithmetic == FLOATS ? 1 : step * format->unit + sum * 0.0f;
        *span = (Span){scale, sum, start_of_sum(format->codes, halves)};
    }
}

static void round_row(const Quantization *format, char *packed, int64_t rows, int64_t row,
                      const float *x, int64_t inputs) {
    if (format->arithmetic == FLOATS) return round_spans(FLOATS, format, packed, rows, row, x, inputs);
    if (format->arithmetic == BYTES) return round_spans(INT4, format, packed, rows, row, x, inputs);
    if (format->codes == TABLE) return round_spans(TABLE, format, packed, rows, row, x, inputs);
    round_spans(INT8, format, packed, rows, row, x, inputs);
}
