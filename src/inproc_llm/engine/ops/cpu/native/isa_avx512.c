/* The kernels for AVX-512 with bf16 dot products: Zen 4, Sapphire Rapids and later. */
#include "kernel.h"

#ifdef HAS_AVX512_KERNELS
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push( \
    __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vnni,fma,f16c"))), \
    apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vnni,fma,f16c")
#endif

#define LANES 16
#define TILE_ROWS 12
#define KERNELS avx512_kernels
#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
