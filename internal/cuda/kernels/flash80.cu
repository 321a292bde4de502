// Attention on compute capability 8.0, in the 99 KiB of shared memory that every such card has.
// targets: float16:80 bfloat16:80
// variants: 64 128
#include "flash.cuh"

FLASH(forward, outputs, 2, 64, 2, 1)
FLASH(queryGrad, queryGrads, 1, 64, 2, 1)
FLASH(keyValueGrad, keyGrads | valueGrads, 1, 64, 2, 1)
