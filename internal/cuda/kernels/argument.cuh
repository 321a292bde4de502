// FIND_ARGUMENT points a pointer at a kernel's argument behind the compiler's back, for the tensor maps that begin it. If nvcc 12.0
// sees an address within the argument escape, it reads all the other fields through memory too, and not as constants.
#pragma once

#define FIND_ARGUMENT(pointer, kernel) asm("mov.b64 %0, " #kernel "_param_0;\ncvta.param.u64 %0, %0;" : "=l"(pointer))
