/* Activations that are scaled by a gate. */

typedef struct {
    float *out;
    const float *x, *gate, *addend; /* The addend may be NULL. */
    int64_t width, gate_width;      /* The gate is as wide as x, or one number. */
} SigmoidGate;

static void sigmoid_gate_row(const void *arguments, int64_t row, Worker *worker) {
    const SigmoidGate *args = arguments;
    const int64_t width = args->width, first = row * width;
    const float *gates = args->gate + row * args->gate_width;
    for (int64_t n = 0; n < width; n += LANES) {
        Floats gate = args->gate_width == 1 ? splat(*gates) : load_upto(gates + n, width - n, 0);
        Floats gated = load_upto(args->x + first + n, width - n, 0) * sigmoid(gate);
        if (args->addend) gated += load_upto(args->addend + first + n, width - n, 0);
        store_upto(args->out + first + n, width - n, gated);
    }
}

static void sigmoid_gate(ThreadPool *pool, const void *arguments, int64_t rows) {
    each_row(pool, sigmoid_gate_row, arguments, rows, 4 * ((const SigmoidGate *)arguments)->width);
}

typedef struct {
    float *out;
    const float *x, *gate, *weight;
    double offset, eps;
    int64_t heads, size;
} GatedRmsNorm;

static void gated_rms_norm_head(const void *arguments, int64_t head, Worker *worker) {
    const GatedRmsNorm *args = arguments;
    const int64_t size = args->size;
    float *out = args->out + head * size;
    rms_norm(out, args->x + head * size, args->weight, args->offset, args->eps, size);
    for (int64_t n = 0; n < size; n += LANES) {
        Floats gate = load_upto(args->gate + head * size + n, size - n, 0);
        store_upto(out + n, size - n, load_upto(out + n, size - n, 0) * (gate * sigmoid(gate)));
    }
}

static void gated_rms_norm(ThreadPool *pool, const void *arguments, int64_t rows) {
    const GatedRmsNorm *args = arguments;
    each_row(pool, gated_rms_norm_head, args, rows * args->heads, 4 * args->size);
}
