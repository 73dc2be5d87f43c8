/* What the Python module and the kernels of each instruction set share. */
#ifndef KERNEL_H
#define KERNEL_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "thread_pool.h"

_Static_assert(sizeof(void *) == 8, "arguments are packed as 8-byte fields");

/* `arguments` is a struct of 8-byte fields, one for each letter of the signature:
 * P is a pointer, q an int64_t and d a double. `rows` is given anew at each replay. */
typedef struct {
    const char *name;
    const char *signature;
    void (*run)(ThreadPool *pool, const void *arguments, int64_t rows);
} Kernel;

/* Compilers before GCC 10 and Clang 9 do not know AVX-512's bf16 instructions, and build the rest. */
#if defined(__x86_64__) && __has_include(<avx512bf16intrin.h>)
#define HAS_AVX512_KERNELS
#endif

/* Each ends with a NULL name, and lists the same kernels in the same order. */
extern const Kernel portable_kernels[], avx2_kernels[], avx512_kernels[];

#endif
