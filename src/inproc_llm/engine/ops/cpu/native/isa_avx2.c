/* The kernels for AVX2 with FMA: most x86 machines. */
#include "kernel.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
#define TILE_ROWS 6
#define KERNELS avx2_kernels
#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
