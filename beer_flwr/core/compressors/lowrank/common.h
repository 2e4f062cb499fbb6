/* What the C files of this package share. */

#include <float.h>
#include <math.h>
#include <stdint.h>

#if FLT_EVAL_METHOD == 2
#error "these kernels need plain float32 and float64 arithmetic"
#endif
/* Clang exports such clones under other names only. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define KERNEL __attribute__((target_clones("avx512f", "avx2", "default")))
#define HAS_16_LANES __builtin_cpu_supports("avx512f")
#else
#define KERNEL
#define HAS_16_LANES 0
#endif
#define INLINE static inline __attribute__((always_inline))

enum { INVALID = -1, NO_MEMORY = -2 };
enum { MAX_RANK = 128, MAX_PATCH = 64, MAX_LEVEL = 32767, MAX_EXPONENT = 15, GAIN_LIMIT = 1024 };

typedef struct { int64_t rows, columns; } Shape;
typedef struct {
    int64_t rank, patch, gains, directions, coefficients; /* the last three are addresses */
    int64_t gain, levels;                                 /* an address, or 0 for no levels */
    int64_t exponents[2], exact; /* of the rows and the columns, and the values: addresses, or 0 */
} Part;
#define AT(type, address) ((type *)(uintptr_t)(address))

/* Each adds to `total`, and returns 0, INVALID if a sum is not finite, or NO_MEMORY. */
int64_t lowrank_add_factors(float *total, Shape shape, const Part *part, double weight);
int64_t lowrank_add_direct(float *total, Shape shape, const Part *part, double weight);
int is_finite(const uint32_t *values, int64_t size);

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
