/* Adds the values that a part stands for to a tensor. The twin of expand.py, so build it without
 * fused multiply-add (-ffp-contract=off).
 */

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common.h"

static double scale_of(int gain) { return ldexp(8 + (gain & 7), (gain - (gain & 7)) / 8 - 3); }

/* 4 to the power of a line's exponent. */
INLINE float unit_of(const int16_t *exponents, int64_t line) {
    union { int32_t bits; float value; } unit = {(127 + 2 * exponents[line]) << 23};
    return unit.value;
}

KERNEL static void to_units(float *lines, int64_t rank, int64_t length, const int16_t *exponents) {
    for (int64_t k = 0; exponents && k < rank; k++)
        for (int64_t i = 0; i < length; i++) lines[k * length + i] *= unit_of(exponents, i);
}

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

/* A part's factors as integers times their lines' units: `rank` by rows, and by columns. */
typedef struct {
    float *left, *right, scale;
    int64_t rank;
} Product;

enum { BAND = 4, STRETCH = 512 }; /* rows and columns that stay in the first cache */
typedef float Floats8 __attribute__((vector_size(32), aligned(4), may_alias));
typedef float Floats16 __attribute__((vector_size(64), aligned(4), may_alias));

/* Adds to `width` times `lanes` values of each row from column j on, with the sums in registers. */
#define ADD_SPANS(type, lanes, width)                                                          \
    for (; j + width * lanes <= end; j += width * lanes) {                                     \
        type sums[BAND][width] = {0};                                                          \
        for (int k = 0; k < count; k++)                                                        \
            for (int w = 0; w < width; w++)                                                    \
                for (int i = 0; i < rows; i++)                                                 \
                    sums[i][w] += factors[k][i] * ((const type *)(lines[k] + j))[w];           \
        for (int i = 0; i < rows; i++)                                                         \
            for (int w = 0; w < width; w++)                                                    \
                ((type *)(total + i * shape.columns + j))[w] += scale * sums[i][w];            \
    }

/* Adds to the columns from j to `end` of up to BAND rows, which share their loads. */
INLINE void add_band(float *total, Shape shape, int64_t row, int rows, int64_t j, int64_t end,
                     const Product *product) {
    float factors[MAX_RANK][BAND], scale = product->scale;
    const float *lines[MAX_RANK], *left = product->left + row;
    int count = 0;
    for (int64_t k = 0; k < product->rank; k++) { /* many are zero, and need no work */
        int any = 0;
        for (int i = 0; i < rows; i++) any |= (factors[count][i] = left[k * shape.rows + i]) != 0;
        lines[count] = product->right + k * shape.columns;
        count += any;
    }
    total += row * shape.columns;
    if (HAS_16_LANES) { ADD_SPANS(Floats16, 16, 4) }
    ADD_SPANS(Floats8, 8, 2)
    ADD_SPANS(float, 1, 1)
}

KERNEL static void add_product(float *total, Shape shape, const Product *product) {
    for (int64_t start = 0; start < shape.columns; start += STRETCH) {
        int64_t end = least(start + STRETCH, shape.columns), row = 0;
        for (; row + BAND <= shape.rows; row += BAND)
            add_band(total, shape, row, BAND, start, end, product);
        while (row < shape.rows) add_band(total, shape, row++, 1, start, end, product);
    }
}

int64_t lowrank_add_factors(float *total, Shape shape, const Part *part, double weight) {
    int64_t shorter = least(shape.rows, shape.columns), longer = most(shape.rows, shape.columns);
    int64_t rank = part->rank, is_tall = shape.rows > shape.columns;
    double *lines = malloc(rank * (longer * sizeof(double) + (longer + shorter) * sizeof(float)));
    if (!lines) return NO_MEMORY;
    float *coefficients = (float *)(lines + rank * longer);
    float *directions = coefficients + rank * longer;
    expand(lines, part, longer);
    float scale = weight * to_integers(directions, coefficients, lines, part, shorter, longer);
    Product product = {is_tall ? coefficients : directions, is_tall ? directions : coefficients,
                       scale, rank};
    to_units(product.left, rank, shape.rows, AT(int16_t, part->exponents[0]));
    to_units(product.right, rank, shape.columns, AT(int16_t, part->exponents[1]));
    add_product(total, shape, &product);
    free(lines);
    /* A product's values are below 2^84 times its scale. Up to 2^100 they are too small to round a
     * finite sum up to infinity. */
    return fabsf(scale) < 0x1p16f || is_finite((uint32_t *)total, shorter * longer) ? 0 : INVALID;
}

KERNEL int64_t lowrank_add_direct(float *restrict total, Shape shape, const Part *part,
                                  double weight) {
    const int16_t *restrict levels = AT(int16_t, part->levels);
    const int16_t *of_rows = AT(int16_t, part->exponents[0]);
    const int16_t *restrict of_columns = AT(int16_t, part->exponents[1]);
    float scale = weight * scale_of(part->gain);
    uint32_t poison = 0;
    for (int64_t i = 0; i < shape.rows; i++, total += shape.columns, levels += shape.columns) {
        float of_row = of_rows ? unit_of(of_rows, i) : 1;
        for (int64_t j = 0; j < shape.columns; j++) {
            float unit = of_columns ? of_row * unit_of(of_columns, j) : of_row;
            poison |= !(fabsf(total[j] += scale * (levels[j] * unit)) < INFINITY);
        }
    }
    return poison ? INVALID : 0;
}
