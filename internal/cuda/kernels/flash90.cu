// Attention on compute capability 9.0, for what the kernels of pipeline.cuh do not take.
// targets: float16:90a bfloat16:90a
// variants: 64 128 256
#include "flash.cuh"

#if VARIANT <= 128
FLASH(forward, outputs, 2, 3)
FLASH(queryGrad, queryGrads, 2, 3)
FLASH(keyValueGrad, keyGrads | valueGrads, 2, 3)
#else
FLASH_TOO(forward, outputs, 2, 2)
FLASH_TOO(queryGrad, queryGrads, 1, 2)
FLASH_TOO(keyGrad, keyGrads, 1, 2)
FLASH_TOO(valueGrad, valueGrads, 1, 2)
#endif
