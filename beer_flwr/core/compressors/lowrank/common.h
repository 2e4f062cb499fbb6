/* What the C files of this package share. */

#include <float.h>
#include <stdint.h>

#if FLT_EVAL_METHOD == 2
#error "these kernels need plain float32 and float64 arithmetic"
#endif
#if defined(__x86_64__) && defined(__GLIBC__)
#define KERNEL __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define KERNEL
#endif
#define INLINE static inline __attribute__((always_inline))

enum { INVALID = -1, NO_MEMORY = -2 };

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

static inline double scale_of(int gain) {
    return __builtin_ldexp(8 + (gain & 7), (gain - (gain & 7)) / 8 - 3);
}
