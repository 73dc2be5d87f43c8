/* The kernels for any 64-bit machine. The compiler maps their vectors to SSE2 or NEON. */
#include "kernel.h"

#define LANES 4
#define TILE_ROWS 3
#define KERNELS portable_kernels
#include "kernels.h"
