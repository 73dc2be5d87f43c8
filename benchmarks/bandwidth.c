/* Reads memory as fast as one thread can. The best shape differs between processors. */
#include <stddef.h>
#include <stdint.h>

/* A vector wider than the machine's would live on the stack. */
#if defined(__AVX512F__)
#define WIDTH 64
#elif defined(__AVX2__)
#define WIDTH 32
#else
#define WIDTH 16
#endif
#define LINE 64

typedef uint64_t vector __attribute__((vector_size(WIDTH)));

/* Reads `streams` equal parts side by side, prefetching `ahead` lines if that is not 0. */
uint64_t read_all(const char *data, size_t bytes, size_t streams, size_t ahead) {
    size_t part = bytes / streams / LINE * LINE;
    vector sum = {0};
    for (size_t offset = 0; offset + 2 * LINE <= part; offset += 2 * LINE) {
        for (size_t stream = 0; stream < streams; stream++) {
            const char *at = data + stream * part + offset;
            if (ahead)
                for (int line = 0; line < 2; line++) __builtin_prefetch(at + (ahead + line) * LINE);
            for (int n = 0; n < 2 * LINE / WIDTH; n++) sum ^= ((const vector *)at)[n];
        }
    }
    uint64_t total = 0;
    for (int lane = 0; lane < WIDTH / 8; lane++) total ^= sum[lane];
    return total;
}
