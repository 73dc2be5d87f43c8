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

/* Each ends with a NULL name, and lists the same kernels in the same order. */
extern const Kernel portable_kernels[], avx2_kernels[], avx512_kernels[];

#endif
