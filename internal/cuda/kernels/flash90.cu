// Attention on compute capability 9.0.
// targets: float16:90a bfloat16:90a
// variants: 64 128 256
#include "flash.cuh"

#if VARIANT == 64
FLASH(forward, outputs, 2, 128, 2, 2)
FLASH(queryGrad, queryGrads, 2, 64, 3, 2)
FLASH(keyValueGrad, keyGrads | valueGrads, 1, 64, 3, 3)
#elif VARIANT == 128
FLASH(forward, outputs, 2, 128, 3, 1)
FLASH(queryGrad, queryGrads, 2, 128, 2, 1)
FLASH(keyValueGrad, keyGrads | valueGrads, 2, 64, 3, 1)
#else
FLASH(forward, outputs, 2, 64, 2, 1)
FLASH(queryGrad, queryGrads, 1, 64, 2, 1)
FLASH(keyGrad, keyGrads, 1, 64, 2, 1)
FLASH(valueGrad, valueGrads, 1, 64, 2, 1)
#endif
