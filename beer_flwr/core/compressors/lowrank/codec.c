/* Writes and decodes lowrank payloads, as docs/lowrank.md specifies them. The twin of coder.py
 * and stream.py.
 *
 * One description of the stream serves both ways: each code_ function takes what to write, which
 * a reader ignores, and returns what the stream holds.
 */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "common.h"

enum { FIRST_GAIN = -64, DIRECT_OFFSET = 24 };
enum { RUN = 16, QUIET = 4096, UNARY = 15, CLASSES = 24, MAX_PREFIX = 16 };
enum { DIRECTIONS, COEFFICIENTS, DIRECT, EXPONENTS, KINDS };

INLINE int bit_length(uint32_t x) { return x ? 32 - __builtin_clz(x) : 0; }

/* ---- The range coder ---- */

#define CERTAIN (1u << 24)

typedef struct { uint32_t zero, seen; } Context; /* `zero` is the chance of a 0 */
typedef struct {
    uint32_t low, high, value;
    uint8_t *bytes;
    int64_t size, at;
    int invalid;
} Coder;

INLINE uint32_t next_byte(Coder *c) { return c->at++ < c->size ? c->bytes[c->at - 1] : 0; }
INLINE void put_byte(Coder *c, uint32_t byte) {
    if (c->at++ < c->size) c->bytes[c->at - 1] = byte;
}

INLINE uint32_t split_at(Coder *c, uint32_t zero) {
    return c->low + (uint32_t)((uint64_t)(c->high - c->low) * zero >> 24);
}

INLINE void narrow(Coder *c, int writing, uint32_t split, int bit) {
    uint32_t one = -bit;
    c->low += (split + 1 - c->low) & one, c->high = split + ((c->high - split) & one);
    while (__builtin_expect((c->low ^ c->high) >> 24 == 0, 0)) {
        if (writing) put_byte(c, c->low >> 24);
        else c->value = c->value << 8 | next_byte(c);
        c->low <<= 8, c->high = c->high << 8 | 255;
    }
}

INLINE void learn(Context *context, int bit) {
    uint32_t zero = context->zero, one = -bit;
    if (__builtin_expect(context->seen < 256, 0)) {
        int shift = bit_length(context->seen++) - 1;
        context->zero += ((CERTAIN - zero) >> shift & ~one) - (zero >> shift & one);
    } else
        context->zero += ((CERTAIN - zero) >> 8 & ~one) - (zero >> 8 & one);
}

INLINE int code_chance(Coder *c, int writing, uint32_t zero, int bit) {
    uint32_t split = split_at(c, zero);
    if (!writing) bit = c->value > split;
    return narrow(c, writing, split, bit), bit;
}

/* Without a branch, which for a sign would be a guess. */
INLINE int code_sign(Coder *c, int writing, Context *context, int bit) {
    bit = code_chance(c, writing, context->zero, bit);
    return learn(context, bit), bit;
}

/* With one, since the caller takes it anyway and the next bit then need not wait for this one. */
INLINE int code_bit(Coder *c, int writing, Context *context, int bit) {
    uint32_t split = split_at(c, context->zero);
    if (writing ? bit : c->value > split) return narrow(c, writing, split, 1), learn(context, 1), 1;
    return narrow(c, writing, split, 0), learn(context, 0), 0;
}

INLINE int code_plain(Coder *c, int writing, int count, int number) {
    int result = 0;
    while (count--) result = 2 * result + code_chance(c, writing, CERTAIN / 2, number >> count & 1);
    return result;
}

/* An Exp-Golomb code of order 2, whose prefix adapts. */
INLINE int code_number(Coder *c, int writing, Context *prefix, int number) {
    int width = 2;
    while (code_bit(c, writing, prefix + width - 2, (number + 4) >> (width + 1) != 0))
        if (++width - 2 == MAX_PREFIX) return c->invalid = 1, 0;
    return (1 << width) + code_plain(c, writing, width, number + 4) - 4;
}

/* ---- The stream ---- */

typedef struct { Context run[CLASSES], above[3][CLASSES], sign[3]; } LevelContexts;
typedef struct {
    Coder coder;
    LevelContexts levels[KINDS];
    Context exact, scaled[2], more[2], direct, patch[MAX_PREFIX], gains[MAX_PREFIX], escape[MAX_PREFIX];
    int gain;
} Stream;

static void fill(Context *contexts, int count, int seen) {
    while (count--) contexts[count] = (Context){CERTAIN / 2, seen};
}

static Context prior(uint64_t zeros, uint64_t ones) {
    return (Context){CERTAIN * zeros / (zeros + ones), 24};
}

static void start(Stream *s, uint8_t *bytes, int64_t size) {
    s->coder = (Coder){.high = UINT32_MAX, .bytes = bytes, .size = size};
    s->gain = FIRST_GAIN;
    fill(&s->exact, 1, 4), fill(s->scaled, 2, 4);
    fill(s->more, 2, 4), fill(&s->direct, 1, 4), fill(s->patch, MAX_PREFIX, 4);
    fill(s->gains, MAX_PREFIX, 4), fill(s->escape, MAX_PREFIX, 4);
    for (LevelContexts *each = s->levels; each < s->levels + KINDS; each++) {
        fill(each->sign, 3, 32);
        for (int k = 0; k < CLASSES; k++) {
            uint64_t mean = (uint64_t)(2 + k % 2) << k / 2; /* in units of 1/256 */
            each->run[k] = prior(256, mean);
            each->above[0][k] = prior(192, mean + 4);
            each->above[1][k] = each->above[2][k] = prior(384, mean + 16);
        }
    }
}

/* Two classes to an octave, from 2 on. */
INLINE int class_of(uint32_t x) {
    int octave = bit_length(x | 2) - 2;
    return least(2 * octave + (x >> octave & 1), CLASSES - 1);
}

/* `sums` has, for each of `period` columns, the magnitudes that earlier lines had there. A
 * reader's levels begin as zeros. */
INLINE void code_levels(Stream *s, int writing, int kind, int16_t *levels, int64_t count,
                        uint16_t *sums, int64_t period) {
    Coder coder = s->coder, *c = &coder; /* a copy that can stay in registers */
    LevelContexts *contexts = s->levels + kind;
    uint32_t recent = 1 << 15, usual = (sums[0] + 3) << 8;
    int last_sign = 0;
    for (int64_t i = 0, column = 0; i < count; i++, column++) {
        int known = 0;
        if (recent < QUIET && count - i >= RUN) {
            int first = 0;
            while (writing && first < RUN && !levels[i + first]) first++;
            known = code_bit(c, writing, contexts->run + class_of(recent >> 4), first < RUN);
            first = known ? code_plain(c, writing, 4, first) : RUN - 1;
            i += first, column += first, last_sign = 0;
            if (!known) {
                recent -= recent >> 2;
                continue;
            }
        }
        if (column >= period) column = period > 1 ? column % period : 0;
        uint32_t here = sums[column] + 3;
        usual += (here << 4) - (usual >> 4);
        int class = class_of((recent + 512) * ((here << 14) / usual) >> 14);
        int level = writing ? levels[i] : 0, wanted = abs(level), size = known;
        while (size < UNARY &&
               code_bit(c, writing, &contexts->above[least(size, 2)][class], wanted > size))
            size++;
        recent += (size << 12) - (recent >> 4);
        if (!size) {
            last_sign = 0;
            continue;
        }
        if (period > 1) sums[column] = least(sums[column] + size, 60000);
        if (size == UNARY) size += code_number(c, writing, s->escape, wanted - UNARY);
        if (size > MAX_LEVEL) c->invalid = 1;
        if (c->invalid) break;
        int negative = code_sign(c, writing, contexts->sign + last_sign, level < 0);
        last_sign = 1 + negative;
        if (!writing) levels[i] = size * (1 - 2 * negative);
    }
    s->coder = coder;
}

INLINE int code_gain(Stream *s, int writing, int gain) {
    int change = gain - s->gain;
    int folded = change < 0 ? ~change * 2 + 1 : change * 2;
    int number = code_number(&s->coder, writing, s->gains, folded);
    s->gain += number % 2 ? ~(number / 2) : number / 2;
    return s->gain;
}

/* No column of a vector comes twice, so one sum that stays zero serves for them all. */
INLINE int64_t period_of(Shape shape) { return shape.rows > 1 ? shape.columns : 1; }
INLINE int64_t max_rank(Shape shape) {
    int64_t shorter = least(shape.rows, shape.columns);
    return shorter > 1 ? least(shorter, MAX_RANK) : 0;
}

INLINE float code_float(Coder *c, int writing, float value) {
    union { float value; uint32_t bits; } word = {value};
    uint32_t upper = code_plain(c, writing, 16, word.bits >> 16);
    word.bits = upper << 16 | code_plain(c, writing, 16, word.bits & 0xFFFF);
    return word.value;
}

/* A reader's part begins with room for both axes, and keeps that of the ones in the stream. */
INLINE void code_exponents(Stream *s, int writing, Shape shape, Part *part) {
    for (int axis = 0; axis < 2; axis++) {
        int64_t count = axis ? shape.columns : shape.rows;
        int16_t *exponents = AT(int16_t, part->exponents[axis]);
        if (count == 1 || !code_bit(&s->coder, writing, s->scaled + axis, exponents != NULL)) {
            part->exponents[axis] = 0;
            continue;
        }
        if (!writing) memset(exponents, 0, 2 * count);
        code_levels(s, writing, EXPONENTS, exponents, count, &(uint16_t){0}, 1);
        while (count--) s->coder.invalid |= abs(exponents[count]) > MAX_EXPONENT;
    }
}

/* `sums` has room for the rows and the columns. */
INLINE void code_factors(Stream *s, int writing, Shape shape, Part *part, uint16_t *sums) {
    Coder *c = &s->coder;
    int64_t shorter = least(shape.rows, shape.columns), longer = most(shape.rows, shape.columns), k;
    for (k = 0; k < max_rank(shape); k++) {
        if (!code_bit(c, writing, s->more + (k > 0), k < part->rank)) break;
        if (k == 0) {
            memset(sums, 0, (shorter + longer) * sizeof *sums);
            part->patch = 1 + code_number(c, writing, s->patch, part->patch - 1);
            if (part->patch > MAX_PATCH || longer % (part->patch * part->patch)) c->invalid = 1;
        }
        int32_t *gain = AT(int32_t, part->gains) + k;
        int16_t *direction = AT(int16_t, part->directions) + k * shorter;
        int16_t *coefficients = AT(int16_t, part->coefficients) + k * longer;
        *gain = code_gain(s, writing, writing ? *gain : 0);
        if (abs(*gain) >= GAIN_LIMIT) c->invalid = 1;
        if (c->invalid) return;
        if (!writing) memset(direction, 0, 2 * shorter), memset(coefficients, 0, 2 * longer);
        code_levels(s, writing, DIRECTIONS, direction, shorter, sums, shorter);
        code_levels(s, writing, COEFFICIENTS, coefficients, longer, sums + shorter, longer);
    }
    part->rank = k;
}

/* Whether the tensor has direct levels. */
INLINE int code_direct(Stream *s, int writing, Shape shape, Part *part, uint16_t *sums) {
    int64_t size = shape.rows * shape.columns;
    if (!code_bit(&s->coder, writing, &s->direct, part->levels != 0)) return 0;
    part->gain = code_gain(s, writing, part->gain - DIRECT_OFFSET) + DIRECT_OFFSET;
    if (llabs(part->gain) >= GAIN_LIMIT) return s->coder.invalid = 1, 0;
    memset(sums, 0, period_of(shape) * sizeof *sums);
    if (!writing) memset(AT(int16_t, part->levels), 0, 2 * size);
    code_levels(s, writing, DIRECT, AT(int16_t, part->levels), size, sums, period_of(shape));
    return 1;
}

static uint16_t *room_for_sums(const Shape *shapes, int64_t count) {
    int64_t size = 1;
    for (int64_t t = 0; t < count; t++) size = most(size, shapes[t].rows + period_of(shapes[t]));
    return malloc(size * sizeof(uint16_t));
}

/* The stream's length. If that exceeds `limit`, the bytes are cut short. */
int64_t lowrank_write(const Shape *shapes, int64_t count, Part *parts, uint8_t *bytes,
                      int64_t limit) {
    Stream s;
    Coder *c = &s.coder;
    uint16_t *sums = room_for_sums(shapes, count);
    if (!sums) return NO_MEMORY;
    start(&s, bytes, limit);
    for (int64_t t = 0; t < count; t++) {
        if (code_bit(c, 1, &s.exact, parts[t].exact != 0)) {
            for (int64_t i = 0; i < shapes[t].rows * shapes[t].columns; i++)
                code_float(c, 1, AT(float, parts[t].exact)[i]);
            continue;
        }
        code_exponents(&s, 1, shapes[t], parts + t);
        code_factors(&s, 1, shapes[t], parts + t, sums);
        code_direct(&s, 1, shapes[t], parts + t, sums);
    }
    free(sums);
    /* A reader supplies zeros after the end, so one byte names a value between low and high. */
    put_byte(c, c->low ? c->high >> 24 : 0);
    while (c->at > 1 && c->at <= limit && !bytes[c->at - 1]) c->at--;
    return c->at;
}

/* ---- Adding a stream ---- */

/* Adds the next part to its tensor. Returns 0, INVALID or NO_MEMORY. */
static int64_t add_part(float *total, Shape shape, Stream *s, double weight, int16_t *levels,
                        uint16_t *sums) {
    int32_t gains[MAX_RANK];
    int64_t size = shape.rows * shape.columns, fault;
    if (code_bit(&s->coder, 0, &s->exact, 0)) {
        for (int64_t i = 0; i < size; i++) total[i] += (float)weight * code_float(&s->coder, 0, 0);
        return is_finite((uint32_t *)total, size) ? 0 : INVALID;
    }
    int16_t *exponents = levels;
    levels += shape.rows + shape.columns;
    int16_t *coefficients = levels + max_rank(shape) * least(shape.rows, shape.columns);
    Part part = {.gains = (uintptr_t)gains, .directions = (uintptr_t)levels,
                 .coefficients = (uintptr_t)coefficients, .levels = (uintptr_t)levels,
                 .exponents = {(uintptr_t)exponents, (uintptr_t)(exponents + shape.rows)}};
    code_exponents(s, 0, shape, &part);
    code_factors(s, 0, shape, &part, sums);
    if (s->coder.invalid) return INVALID;
    if (part.rank && (fault = lowrank_add_factors(total, shape, &part, weight))) return fault;
    int has_direct = code_direct(s, 0, shape, &part, sums);
    if (s->coder.invalid) return INVALID;
    return has_direct ? lowrank_add_direct(total, shape, &part, weight) : 0;
}

/* Adds the stream, times `weight`, to its tensors. Returns 0, INVALID or NO_MEMORY. */
int64_t lowrank_add(float *total, const Shape *shapes, int64_t count, uint8_t *bytes, int64_t size,
                    double weight) {
    int64_t room = 1;
    for (const Shape *each = shapes; each < shapes + count; each++) {
        int64_t lines = each->rows + each->columns;
        room = most(room, lines + most(each->rows * each->columns, max_rank(*each) * lines));
    }
    uint16_t *sums = room_for_sums(shapes, count);
    int16_t *levels = malloc(room * sizeof *levels);
    int64_t fault = sums && levels ? 0 : NO_MEMORY;
    Stream s;
    start(&s, bytes, size);
    while (s.coder.at < 4) s.coder.value = s.coder.value << 8 | next_byte(&s.coder);
    for (const Shape *shape = shapes; !fault && shape < shapes + count; shape++) {
        fault = add_part(total, *shape, &s, weight, levels, sums);
        total += shape->rows * shape->columns;
    }
    free(sums), free(levels);
    return !fault && s.coder.at < size ? INVALID : fault; /* no byte may be left over */
}
