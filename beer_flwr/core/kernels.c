/* The step's loops, fused. Each gives the same bits as its NumPy twin, so build this without
 * fused multiply-add (-ffp-contract=off). kernels.py checks every size before it calls.
 *
 * Arrays hold `rows` nodes of `size` values each. The vector types are those of GCC and Clang,
 * with the four lanes that SSE2 and NEON both have.
 */

#include <float.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || FLT_EVAL_METHOD == 2
#error "these kernels need little-endian words and plain float32 arithmetic"
#endif
/* Clang exports such clones under other names only. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define KERNEL __attribute__((target_clones("avx2", "default")))
#else
#define KERNEL
#endif
#define INLINE static inline __attribute__((always_inline))

enum { LANES = 4, BLOCK = 32, QUADS = BLOCK / LANES, OCTETS = BLOCK / 8 };

typedef float Floats __attribute__((vector_size(16), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(16)));
typedef uint32_t Bits __attribute__((vector_size(16)));
/* Eight lanes serve where nothing is compared. Then two registers of four do as well as one. */
typedef float Floats8 __attribute__((vector_size(32), aligned(4), may_alias));
typedef uint32_t Bits8 __attribute__((vector_size(32)));
typedef union { float value; uint32_t bits; } Word;

#define ACROSS(v, op) ((v[0] op v[2]) op (v[1] op v[3]))
#define SIGN 0x80000000u

/* The bit of each value in a block's word, for the four values of quad q. */
INLINE Bits flags(int q) { return (Bits){1, 2, 4, 8} << LANES * q; }
INLINE Bits is_set(uint32_t word, int q) { return (Bits)((word & flags(q)) == flags(q)); }
INLINE Floats choose(Ints mask, Floats yes, Floats no) {
    return (Floats)(((Ints)yes & mask) | ((Ints)no & ~mask));
}
INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }
INLINE Floats smaller(Floats a, Floats b) { return choose(a < b, a, b); }
INLINE float largest(Floats v) {
    v = larger(v, (Floats){v[2], v[3], v[0], v[1]});
    return v[0] > v[1] ? v[0] : v[1];
}
/* Zero for a finite value, and NaN for any other. */
INLINE Bits poison(Floats v) { return (Bits)(v - v); }

/* ---- The update ---- */

KERNEL void average(float *restrict mean, float *restrict values, int64_t size, float keep,
                    float take) {
    for (int64_t i = 0; i < size; i++) mean[i] = values[i] = keep * mean[i] + take * values[i];
}

KERNEL void descend(float *restrict x, const float *restrict v, int64_t size, float lr) {
    for (int64_t i = 0; i < size; i++) x[i] -= lr * v[i];
}

/* The mesh's three lines of bookkeeping. See their twins in kernels.py. */
KERNEL void add_news(float *restrict new, const float *restrict g, float *restrict e, int64_t size,
                     float late, float factor, float kappa, float rest) {
    for (int64_t i = 0; i < size; i++) {
        float news = (new[i] - g[i]) * late * factor;
        new[i] = news * rest + kappa * (e[i] += news);
    }
}

KERNEL void book(const float *restrict sent, float *restrict g, float *restrict e, int64_t size,
                 float beta) {
    for (int64_t i = 0; i < size; i++) e[i] -= sent[i], g[i] += beta * sent[i];
}

KERNEL void add_estimate(float *restrict sum, float *restrict estimate, int64_t size, float factor,
                         float beta) {
    for (int64_t i = 0; i < size; i++) {
        float news = sum[i];
        sum[i] += factor * estimate[i], estimate[i] += beta * news;
    }
}

/* A later block's two cache lines. With so many streams, the processor's own guesses come late. */
INLINE void fetch_ahead(const float *block) {
    __builtin_prefetch(block + 12 * BLOCK), __builtin_prefetch(block + 12 * BLOCK + BLOCK / 2);
}

/* `count` values of `type` from `at` on. So few that their sums stay in registers. */
#define PULL(type, count)                                                                      \
    {                                                                                          \
        type sum[count] = {0};                                                                 \
        const type *own = (const type *)(ours + at);                                           \
        for (int64_t link = firsts[row]; link < firsts[row + 1]; link++) {                     \
            const type *other = (const type *)(theirs[link] + at);                             \
            float w = weights[link];                                                           \
            if (flows) {                                                                       \
                type *flow = (type *)(flows[link] + at);                                       \
                float share = shares[link];                                                    \
                for (int i = 0; i < count; i++)                                                \
                    sum[i] += share * (flow[i] += w * (other[i] - own[i]));                    \
            } else {                                                                           \
                for (int i = 0; i < count; i++) sum[i] += w * (other[i] - own[i]);             \
            }                                                                                  \
        }                                                                                      \
        for (int i = 0; i < count; i++) ((type *)(total + at))[i] += factor * sum[i];          \
    }

/* Row r has the links firsts[r] to firsts[r + 1] - 1. It adds factor * sum(w_j * (theirs_j - ours))
 * to `total`. With `flows`, each term is first added to its link's flow, and the sum is over the
 * flows times their `shares`.
 */
KERNEL void add_pulls(float *total, const float *ours, int64_t rows, int64_t size,
                      const int64_t *firsts, const float *const *theirs, const float *weights,
                      float *const *flows, const float *shares, float factor) {
    for (int64_t row = 0; row < rows; row++, total += size, ours += size) {
        int64_t at = 0;
        for (; at + BLOCK <= size; at += BLOCK) {
            fetch_ahead(total + at), fetch_ahead(ours + at);
            for (int64_t link = firsts[row]; link < firsts[row + 1]; link++) {
                fetch_ahead(theirs[link] + at);
                if (flows) fetch_ahead(flows[link] + at);
            }
            PULL(Floats8, OCTETS)
        }
        for (; at < size; at++) PULL(float, 1)
    }
}

/* Whether no value is infinite or NaN. */
KERNEL int is_finite(const uint32_t *values, int64_t size) {
    uint32_t bad = 0;
    for (int64_t i = 0; i < size; i++) bad |= (values[i] & ~SIGN) + 0x800000;
    return !(bad & SIGN);
}

/* ---- The compressors with a scale for each block ---- */

/* Where a block stands in a payload. Its bits are `count` from `at` on, in each plane. */
typedef struct {
    uint8_t *scale, *planes;
    int64_t at, plane_bits;
    int count;
} Place;

INLINE uint32_t read_plane(Place p, int plane) {
    uint64_t at = plane * p.plane_bits + p.at, word = 0;
    uint32_t whole;
    if (p.count == BLOCK && at % 8 == 0) return memcpy(&whole, p.planes + at / 8, 4), whole;
    for (uint64_t k = 0; 8 * k < at % 8 + p.count; k++)
        word |= (uint64_t)p.planes[at / 8 + k] << 8 * k;
    return (word >> at % 8) & ((1ull << p.count) - 1);
}

INLINE void write_plane(Place p, int plane, uint32_t bits) {
    uint64_t at = plane * p.plane_bits + p.at, word = (uint64_t)bits << at % 8;
    if (p.count == BLOCK && at % 8 == 0)
        memcpy(p.planes + at / 8, &bits, 4);
    else
        for (uint64_t k = 0; 8 * k < at % 8 + p.count; k++) p.planes[at / 8 + k] |= word >> 8 * k;
}

/* The bits of a mean, moved so that its exponent is that of the nearest power of two. */
INLINE uint32_t rounded(float mean) { return (Word){mean}.bits + 0x400000; }

#define LOW(v) ((Bits){v[0], v[1], v[2], v[3]})
#define HIGH(v) ((Bits){v[4], v[5], v[6], v[7]})
#define SIGN_SHIFTS(o) ((Bits8){31, 30, 29, 28, 27, 26, 25, 24} - 8 * (o))

INLINE Bits encode_signs(const float *copy, const float *private, Place p) {
    Bits8 signs = {0};
    Floats8 sums = {0};
    for (int o = 0; o < OCTETS; o++) {
        /* Adding zero turns -0.0, which is not below zero, into 0.0. */
        Bits8 lag = (Bits8)(((const Floats8 *)private)[o] - ((const Floats8 *)copy)[o] + 0.0f);
        signs |= (lag & SIGN) >> SIGN_SHIFTS(o);
        sums += (Floats8)(lag & ~SIGN);
    }
    Floats quad = (Floats)LOW(((Bits8)sums)) + (Floats)HIGH(((Bits8)sums));
    float mean = ACROSS(quad, +) * (1.0f / BLOCK);
    /* The sum is due in float64, but float32 gives the same power unless it is near a tie. */
    if (p.count < BLOCK || !(mean <= FLT_MAX) || ((rounded(mean) + 64) & 0x7FFFFF) < 128) {
        double sum = 0;
        for (int i = 0; i < p.count; i++) sum += __builtin_fabsf(private[i] - copy[i]);
        mean = sum / p.count;
    }
    *p.scale = rounded(mean) >> 23 < 254 ? rounded(mean) >> 23 : 254;
    Bits word = LOW(signs) | HIGH(signs);
    write_plane(p, 0, ACROSS(word, |));
    return poison((Floats){mean});
}

INLINE Bits add_signs(float *copy, Place p) {
    Bits8 signs = (Bits8){0} + read_plane(p, 0), bad = {0};
    uint32_t scale = (uint32_t)*p.scale << 23;
    for (int o = 0; o < OCTETS; o++) {
        Floats8 sum = ((Floats8 *)copy)[o] += (Floats8)((signs << SIGN_SHIFTS(o) & SIGN) | scale);
        bad |= (Bits8)(sum - sum);
    }
    return LOW(bad) | HIGH(bad);
}

INLINE Bits encode_levels(const Floats *copy, const Floats *private, Place p, int width) {
    Floats lags[QUADS], above = {0}, below = {0}, zero = {0};
    Bits bad = {0};
    for (int q = 0; q < QUADS; q++) {
        bad |= poison(lags[q] = private[q] - copy[q]);
        above = larger(lags[q], above), below = smaller(lags[q], below);
    }
    float top = 1 << (width - 1), highest = largest(above), deepest = largest(-below);
    float wanted = (highest > deepest ? highest : deepest) / top;
    uint32_t half = ((Word){wanted > FLT_MIN ? wanted : FLT_MIN}.bits + 0xFFFF) >> 16;
    uint32_t limit = (Word){FLT_MAX / top}.bits >> 16;
    half = (half < limit ? half : limit) | (highest > deepest) << 15;
    p.scale[0] = half, p.scale[1] = half >> 8;

    Ints levels[QUADS];
    for (int q = 0; q < QUADS; q++) {
        Floats level = lags[q] / (Word){.bits = half << 16}.value;
        level = smaller(larger(level, zero - top), zero + (top - 1));
        levels[q] = __builtin_convertvector((level + 0x1.8p23f) - 0x1.8p23f, Ints); /* to even */
    }
    for (int plane = 0; plane < width; plane++) {
        Bits word = {0};
        for (int q = 0; q < QUADS; q++) word |= (Bits)(-(levels[q] >> plane & 1)) & flags(q);
        write_plane(p, plane, ACROSS(word, |));
    }
    return bad;
}

INLINE Bits add_levels(Floats *copy, Place p, int width) {
    Bits levels[QUADS] = {{0}}, bad = {0};
    for (int plane = 0; plane < width; plane++) {
        uint32_t word = read_plane(p, plane), worth = (plane == width - 1 ? ~0u : 1u) << plane;
        for (int q = 0; q < QUADS; q++) levels[q] |= is_set(word, q) & worth;
    }
    float step = (Word){.bits = (uint32_t)p.scale[0] << 16 | (uint32_t)p.scale[1] << 24}.value;
    for (int q = 0; q < QUADS; q++)
        bad |= poison(copy[q] += step * __builtin_convertvector((Ints)levels[q], Floats));
    return bad;
}

INLINE Bits code_block(float *copy, const float *private, Place p, int width) {
    if (width == 1) return private ? encode_signs(copy, private, p) : add_signs(copy, p);
    return private ? encode_levels((Floats *)copy, (const Floats *)private, p, width)
                   : add_levels((Floats *)copy, p, width);
}

INLINE int code_blocks(float *copy, const float *private, uint8_t *payload, int64_t rows,
                       int64_t payload_size, const int64_t *edges, int64_t blocks, int width) {
    int64_t size = edges[blocks], scale_size = width == 1 ? 1 : 2;
    Bits bad = {0};
    for (int64_t row = 0; row < rows; row++, payload += payload_size) {
        for (int64_t b = 0; b < blocks; b++) {
            Place p = {payload + scale_size * b, payload + scale_size * blocks, edges[b], size,
                       edges[b + 1] - edges[b]};
            int64_t at = row * size + p.at;
            if (__builtin_expect(p.count == BLOCK, 1)) {
                bad |= code_block(copy + at, private ? private + at : 0, p, width);
                continue;
            }
            float ours[BLOCK] = {0}, target[BLOCK] = {0}; /* padding encodes to zero bits */
            memcpy(ours, copy + at, p.count * sizeof(float));
            if (private) memcpy(target, private + at, p.count * sizeof(float));
            bad |= code_block(ours, private ? target : 0, p, width);
            if (!private) memcpy(copy + at, ours, p.count * sizeof(float));
        }
    }
    return !ACROSS(bad, |);
}

/* Given `private`, fills the zeroed payload from `private - copy`. Else adds what the payload
 * stands for to `copy`. Block b is the values edges[b] to edges[b + 1] - 1. A `width` of 1 is
 * `sign`, and any other is `quant`. Returns whether all that it read and wrote is finite.
 */
KERNEL int code(float *copy, const float *private, uint8_t *payload, int64_t rows,
                int64_t payload_size, const int64_t *edges, int64_t blocks, int width) {
    /* With constants, each way of `sign` gets a loop of its own. */
    if (width == 1 && private)
        return code_blocks(copy, private, payload, rows, payload_size, edges, blocks, 1);
    if (width == 1) return code_blocks(copy, 0, payload, rows, payload_size, edges, blocks, 1);
    return code_blocks(copy, private, payload, rows, payload_size, edges, blocks, width);
}
