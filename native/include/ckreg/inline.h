// Forced inlining, which also keeps the linker from sharing one copy between instruction sets.
#pragma once

#ifdef __CUDACC__
#define CKREG_INLINE __host__ __device__ __forceinline__
#else
#define CKREG_INLINE inline __attribute__((always_inline))
#endif
