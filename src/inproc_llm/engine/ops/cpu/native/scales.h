/* A column's scales, in whichever types and levels they are stored, as one float for each group. */

#define BLOCK_INPUTS 256

/* LANES scales of a section, from number `first` on. */
INLINE Floats read_scales(Section section, const char *column, int64_t first) {
    const char *values = column + section.start;
    if (section.type == SCALE_FLOAT16) return widen(FLOAT16, values + 2 * first, 0, 0);
    if (section.type == SCALE_INT8) return as_floats(widen_to_ints(values + first, 1));
    if (section.type == SCALE_FLOAT32) return load(values + 4 * first);
    if (section.type == SCALE_UINT8) return as_floats(widen_to_ints(values + first, 0));
    if (section.type == SCALE_EXPONENT) return (Floats)((Words)widen_to_ints(values + first, 0) << 23);
    if (section.type == SCALE_E4M3) return widen_e4m3(values + (first & -SIDE), first % SIDE) * E4M3_UNIT;
    uint16_t __attribute__((vector_size(2 * LANES))) bfloats;
    memcpy(&bfloats, values + 2 * first, sizeof bfloats);
    return (Floats)(__builtin_convertvector(bfloats, Words) << 16);
}

INLINE int has_offsets(const Quantization *format) { return format->offsets.type != NO_SCALE; }

INLINE Floats block_scales(Section section, const char *column, int64_t first) {
    return section.type == NO_SCALE ? splat(1) : read_scales(section, column, first);
}

/* Memory would stand idle while scales are unpacked, so each group prefetches this much of the codes. */
INLINE int ahead_per_group(const Quantization *format) { return has_offsets(format) ? 48 : 24; }

INLINE void unpack_scales_as(Quantization format, ScaleType scale_type, ScaleType offset_type,
                             const char *column, int64_t inputs, float *scales, float *shifts) {
    format.scales.type = scale_type;
    format.offsets.type = offset_type;
    const int64_t count = ((inputs + format.group - 1) >> __builtin_ctz(format.group)) * SIDE;
    const int64_t in_block = BLOCK_INPUTS * SIDE >> __builtin_ctz(format.group);
    const int64_t together = format.blocks.type == NO_SCALE ? count : in_block;
    const float unit = format.codes == E4M3 ? E4M3_UNIT : 1;
    const Floats middle = splat(middle_code(format.codes));
    const uintptr_t ahead = (uintptr_t)column + format.codes_start + CODES_AHEAD;
    for (int64_t first = 0, block = 0; first < count; first += together, block += SIDE) {
        Floats factors[SIDE_VECTORS], offset_factors[SIDE_VECTORS];
        UNROLLED for (int v = 0; v < SIDE_VECTORS; v++) {
            factors[v] = block_scales(format.blocks, column, block + v * LANES) * unit;
            offset_factors[v] = block_scales(format.block_offsets, column, block + v * LANES);
        }
        for (int64_t group = first; group < lesser(first + together, count); group += SIDE) {
            __builtin_prefetch((const void *)(ahead + group / SIDE * ahead_per_group(&format)));
            UNROLLED for (int v = 0; v < SIDE_VECTORS; v++) {
                const int64_t n = group + v * LANES;
                const Floats scale = read_scales(format.scales, column, n) * factors[v];
                store(scales + n, scale);
                if (!has_offsets(&format)) continue;
                const Floats offset = read_scales(format.offsets, column, n);
                const int is_zero_point = format.offsets.type == SCALE_UINT8;
                store(shifts + n, is_zero_point ? scale * (middle - offset)
                                                : fused(scale, middle, offset * offset_factors[v]));
            }
        }
    }
}

/* Fills [group][output] so that a weight is `scale * value + shift`, where an integer's value is
 * centred on zero. Without offsets there are no shifts. */
static void unpack_scales(const Quantization *format, const char *column, int64_t inputs, float *scales,
                          float *shifts) {
    const ScaleType scale = format->scales.type, offset = format->offsets.type;
    /* The types of the common formats with small groups are made constants. */
#define IF_TYPES(a, b) \
    if (LANES > 4 && scale == a && offset == b) \
        return unpack_scales_as(*format, a, b, column, inputs, scales, shifts);
    IF_TYPES(SCALE_FLOAT16, NO_SCALE)
    IF_TYPES(SCALE_INT8, NO_SCALE)
    IF_TYPES(SCALE_INT8, SCALE_INT8)
#undef IF_TYPES
    unpack_scales_as(*format, scale, offset, column, inputs, scales, shifts);
}
