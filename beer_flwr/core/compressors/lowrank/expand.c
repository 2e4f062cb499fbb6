/* Adds the values that a part stands for to a tensor. The twin of expand.py, so build it without
 * fused multiply-add (-ffp-contract=off).
 */

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common.h"

static double scale_of(int gain) { return ldexp(8 + (gain & 7), (gain - (gain & 7)) / 8 - 3); }

static void fill_basis(double *basis, int side) {
    for (int f = 0; f < side; f++)
        for (int x = 0; x < side; x++) {
            double cosine = cos(3.141592653589793 * f * (2 * x + 1) / (2 * side));
            basis[f * side + x] = rint(32768 * sqrt((f ? 2.0 : 1.0) / side) * cosine) / 32768;
        }
}

/* Undoes the cosine transform of one line. No sum is rounded, so their order does not matter. */
INLINE void restore(double *restrict line, const int16_t *levels, int64_t length, int side,
                    const double *basis, const int *order) {
    int64_t patches = length / (side * side);
    memset(line, 0, length * sizeof *line);
    for (int64_t p = 0; p < patches; p++, line += side * side)
        for (int a = 0; a < side; a++) {
            double row[MAX_PATCH];
            int any = 0;
            for (int x = 0; x < side; x++) row[x] = 0;
            for (int b = 0; b < side; b++) {
                int level = levels[order[a * side + b] * patches + p];
                if (!level) continue;
                any = 1;
                for (int x = 0; x < side; x++) row[x] += level * basis[b * side + x];
            }
            for (int y = 0; any && y < side; y++)
                for (int x = 0; x < side; x++) line[y * side + x] += basis[a * side + y] * row[x];
        }
}

/* The coefficients of all products, times their scales. */
KERNEL static void expand(double *lines, const Part *part, int64_t length) {
    int side = part->patch, order[MAX_PATCH * MAX_PATCH], next = 0;
    double basis[MAX_PATCH * MAX_PATCH];
    fill_basis(basis, side);
    for (int sum = 0; sum < 2 * side - 1; sum++)
        for (int a = most(0, sum - side + 1); a < side && a <= sum; a++)
            order[a * side + sum - a] = next++;
    for (int64_t k = 0; k < part->rank; k++) {
        const int16_t *levels = AT(int16_t, part->coefficients) + k * length;
        double *line = lines + k * length, scale = scale_of(AT(int32_t, part->gains)[k]);
        if (side == 1)
            for (int64_t i = 0; i < length; i++) line[i] = levels[i];
        else if (side == 3) /* the usual filter, whose loops the compiler then unrolls */
            restore(line, levels, length, 3, basis, order);
        else
            restore(line, levels, length, side, basis, order);
        for (int64_t i = 0; i < length; i++) line[i] *= scale;
    }
}

/* Turns both factors into integers whose product is exact in float32. Returns what 1 stands for. */
KERNEL static double to_integers(float *directions, float *coefficients, const double *lines,
                                 const Part *part, int64_t shorter, int64_t longer) {
    const int16_t *levels = AT(int16_t, part->directions);
    double bound = 0;
    for (int64_t k = 0; k < part->rank; k++) {
        int top = 1;
        union { int64_t bits; double value; } peak = {0}; /* magnitudes order as their bits do */
        for (int64_t i = k * shorter; i < (k + 1) * shorter; i++)
            directions[i] = levels[i], top = abs(levels[i]) > top ? abs(levels[i]) : top;
        for (int64_t i = k * longer; i < (k + 1) * longer; i++) {
            int64_t bits;
            memcpy(&bits, lines + i, sizeof bits);
            peak.bits = most(peak.bits, bits & INT64_MAX);
        }
        bound += top * peak.value;
    }
    int exponent;
    frexp(bound, &exponent);
    double inverse = ldexp(1, 24 - exponent);
    for (int64_t i = 0; i < part->rank * longer; i++)
        coefficients[i] = (int32_t)(lines[i] * inverse);
    return 1 / inverse;
}

enum { BAND = 4 };
typedef float Floats8 __attribute__((vector_size(32), aligned(4), may_alias));
typedef float Floats16 __attribute__((vector_size(64), aligned(4), may_alias));

/* Adds to `width` times `lanes` values of each row from column j on, with the sums in registers. */
#define ADD_SPANS(type, lanes, width)                                                          \
    for (; j + width * lanes <= columns; j += width * lanes) {                                 \
        type sums[BAND][width] = {0};                                                          \
        for (int k = 0; k < count; k++)                                                        \
            for (int w = 0; w < width; w++)                                                    \
                for (int i = 0; i < rows; i++)                                                 \
                    sums[i][w] += factors[k][i] * ((const type *)(lines[k] + j))[w];           \
        for (int i = 0; i < rows; i++)                                                         \
            for (int w = 0; w < width; w++)                                                    \
                ((type *)(total + i * columns + j))[w] += scale * sums[i][w];                  \
    }

/* Adds to up to BAND rows, which share their loads. Returns whether the sums are finite. */
INLINE int add_band(float *total, int rows, Shape shape, int64_t rank, const float *left,
                    const float *right, float scale) {
    float factors[MAX_RANK][BAND];
    const float *lines[MAX_RANK];
    int64_t columns = shape.columns, j = 0;
    int count = 0, poison = 0;
    for (int64_t k = 0; k < rank; k++) { /* many are zero, and need no work */
        int any = 0;
        for (int i = 0; i < rows; i++) any |= (factors[count][i] = left[k * shape.rows + i]) != 0;
        lines[count] = right + k * columns;
        count += any;
    }
    if (HAS_16_LANES) { ADD_SPANS(Floats16, 16, 2) }
    ADD_SPANS(Floats8, 8, 2)
    ADD_SPANS(float, 1, 1)
    for (j = 0; j < rows * columns; j++) poison |= !(fabsf(total[j]) < INFINITY);
    return !poison;
}

KERNEL static int add_product(float *total, Shape shape, int64_t rank, const float *left,
                              const float *right, float scale) {
    int finite = 1;
    int64_t i = 0;
    for (; i + BAND <= shape.rows; i += BAND)
        finite &= add_band(total + i * shape.columns, BAND, shape, rank, left + i, right, scale);
    for (; i < shape.rows; i++)
        finite &= add_band(total + i * shape.columns, 1, shape, rank, left + i, right, scale);
    return finite;
}

int64_t lowrank_add_factors(float *total, int64_t rows, int64_t columns, const Part *part,
                            double weight) {
    int64_t shorter = least(rows, columns), longer = most(rows, columns), rank = part->rank;
    double *lines = malloc(rank * (longer * sizeof(double) + (longer + shorter) * sizeof(float)));
    if (!lines) return NO_MEMORY;
    float *coefficients = (float *)(lines + rank * longer);
    float *directions = coefficients + rank * longer;
    expand(lines, part, longer);
    float scale = weight * to_integers(directions, coefficients, lines, part, shorter, longer);
    float *left = rows > columns ? coefficients : directions;
    float *right = rows > columns ? directions : coefficients;
    int finite = add_product(total, (Shape){rows, columns}, rank, left, right, scale);
    free(lines);
    return finite ? 0 : INVALID;
}

KERNEL static int64_t add_levels(float *restrict total, const int16_t *restrict levels,
                                 int64_t size, float scale) {
    uint32_t poison = 0;
    for (int64_t i = 0; i < size; i++) {
        float value = total[i] += scale * levels[i];
        poison |= !(fabsf(value) < INFINITY);
    }
    return poison ? INVALID : 0;
}

int64_t lowrank_add_direct(float *total, int64_t size, const Part *part, double weight) {
    return add_levels(total, AT(int16_t, part->levels), size, weight * scale_of(part->gain));
}
