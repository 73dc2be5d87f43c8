/* Reads memory as fast as one thread can. The best shape differs between processors. */
#include <stddef.h>
#include <stdint.h>

typedef uint64_t line __attribute__((vector_size(64)));

/* Reads `streams` equal parts side by side, prefetching `ahead` lines if that is not 0. */
uint64_t read_all(const line *data, size_t bytes, size_t streams, size_t ahead) {
    size_t lines = bytes / sizeof(line) / streams;
    line sum = {0};
    for (size_t i = 0; i + 4 <= lines; i += 4) {
        for (size_t stream = 0; stream < streams; stream++) {
            const line *at = data + stream * lines + i;
            if (ahead)
                for (int j = 0; j < 4; j++) __builtin_prefetch(at + ahead + j);
            sum ^= (at[0] ^ at[1]) ^ (at[2] ^ at[3]);
        }
    }
    return sum[0] ^ sum[1] ^ sum[2] ^ sum[3] ^ sum[4] ^ sum[5] ^ sum[6] ^ sum[7];
}
