// Attention on compute capability 8.0, in the 99 KiB of shared memory that every such card has.
// targets: float16:80 bfloat16:80
// variants: 64 128
#include "flash.cuh"

FLASH_TOO(forward, outputs, 2, 2)
FLASH_TOO(queryGrad, queryGrads, 1, 2)
FLASH_TOO(keyValueGrad, keyGrads | valueGrads, 1, 2)
