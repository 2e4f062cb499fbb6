/* The encoder's passes over values: the twin of quantize.py, which explains them. Sums run in
 * BLOCK lanes, so that they vectorize and NumPy can form them in the same order.
 */

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common.h"

enum { BLOCK = 32 };

typedef struct {
    float busy, rounding, level_bits, line_bits;
    float thresholds[BLOCK + 1], block_bits[BLOCK + 1];
} Rule;
typedef struct { double dot, square, bits; } Sums;

static double across(const double *lanes) {
    double sum = 0;
    for (int j = 0; j < BLOCK; j++) sum += lanes[j];
    return sum;
}

/* A whole block from `at` on, which is a copy padded with zeros at the end of the line. */
INLINE const float *block_at(const float *values, int64_t at, int64_t length, float *padded) {
    if (at + BLOCK <= length) return values + at;
    memset(padded, 0, BLOCK * sizeof *padded);
    return memcpy(padded, values + at, (length - at) * sizeof *padded);
}

KERNEL int64_t lowrank_measure(const float *values, int64_t length, double *energy_and_peak) {
    double squares[BLOCK] = {0};
    float padded[BLOCK], peaks[BLOCK] = {0}, peak = 0;
    for (int64_t at = 0; at < length; at += BLOCK) {
        const float *x = block_at(values, at, length, padded);
        for (int j = 0; j < BLOCK; j++) {
            squares[j] += (double)x[j] * x[j];
            peaks[j] = fabsf(x[j]) > peaks[j] ? fabsf(x[j]) : peaks[j];
        }
    }
    for (int j = 0; j < BLOCK; j++) peak = peaks[j] > peak ? peaks[j] : peak;
    energy_and_peak[0] = across(squares), energy_and_peak[1] = peak;
    return 0;
}

KERNEL int64_t lowrank_round_line(const float *values, int64_t length, float step, float inverse,
                                  const Rule *rule, int16_t *levels, Sums *sums) {
    double dots[BLOCK] = {0}, squares[BLOCK] = {0}, bits = 0;
    int64_t blocks[BLOCK + 1] = {0}, octaves = 0;
    float padded[BLOCK], busy = rule->busy * step, rounding = rule->rounding;
    memset(levels, 0, length * sizeof *levels);
    for (int64_t at = 0; at < length; at += BLOCK) {
        const float *x = block_at(values, at, length, padded);
        int candidates = 0, count = 0, octave_sum = 0;
        for (int j = 0; j < BLOCK; j++) candidates += fabsf(x[j]) > busy;
        if (!candidates) continue;
        float threshold = rule->thresholds[candidates] * step;
        int16_t block[BLOCK];
        for (int j = 0; j < BLOCK; j++) {
            union { float value; int32_t bits; } size = {fabsf(x[j]) * inverse + rounding};
            /* Clamped to 1 and MAX_LEVEL by their bits, since that needs no branch. */
            size.bits = size.bits < 0x3F800000 ? 0x3F800000 : size.bits;
            size.bits = size.bits > 0x46FFFE00 ? 0x46FFFE00 : size.bits;
            int mask = -(fabsf(x[j]) > threshold), level = (int)size.value & mask;
            count -= mask, octave_sum += ((size.bits >> 23) - 127) & mask;
            dots[j] += (double)fabsf(x[j]) * level, squares[j] += level * level;
            block[j] = x[j] < 0 ? -level : level;
        }
        blocks[count]++, octaves += octave_sum;
        if (at + BLOCK <= length) memcpy(levels + at, block, sizeof block);
        else memcpy(levels + at, block, (length - at) * sizeof *levels);
    }
    for (int count = 0; count <= BLOCK; count++)
        bits += blocks[count] * (double)rule->block_bits[count];
    *sums = (Sums){across(dots), across(squares), bits + octaves * (double)rule->level_bits};
    return 0;
}

KERNEL static void subtract(float *restrict line, const int16_t *restrict levels, int64_t length,
                            float factor) {
    for (int64_t i = 0; i < length; i++) line[i] -= factor * levels[i];
}

static double nearest_scale(double scale) {
    int exponent;
    double fraction = frexp(scale, &exponent);
    return ldexp((int)(16 * fraction + 0.5), exponent - 4);
}

/* `results` gets the scale of each line, then the energy that each keeps, then the bits of each. */
int64_t lowrank_quantize(const float *lines, int64_t count, int64_t length, const double *gram,
                         const double *extra_bits, double step, double price, const Rule *rule,
                         int16_t *levels, double *results) {
    double *scales = results, *kept = scales + count, *bits = kept + count;
    float *rest = gram ? malloc(length * sizeof *rest) : NULL;
    if (gram && !rest) return NO_MEMORY;
    for (int64_t k = 0; k < count; k++) {
        const float *line = lines + k * length;
        double weight = gram ? gram[k * count + k] : 1, norm = sqrt(weight);
        if (gram) line = memcpy(rest, line, length * sizeof *rest);
        for (int64_t j = 0; gram && j < k; j++)
            if (kept[j] && gram[k * count + j])
                subtract(rest, levels + j * length, length, gram[k * count + j] * scales[j]);
        double grid = nearest_scale(step / norm) * weight;
        Sums sums;
        lowrank_round_line(line, length, step * norm, 1 / grid, rule, levels + k * length, &sums);
        scales[k] = kept[k] = bits[k] = 0;
        if (!sums.square) continue;
        double scale = nearest_scale(sums.dot / (sums.square * weight));
        double energy = scale * (2 * sums.dot - scale * weight * sums.square);
        double cost = sums.bits + rule->line_bits + (extra_bits ? extra_bits[k] : 0);
        if (energy > price * step * step * cost)
            scales[k] = scale, kept[k] = energy, bits[k] = cost;
    }
    free(rest);
    return 0;
}
