/* The element-wise steps of exact arithmetic, each in one pass. kernels/exact/ has the plain code, whose bits these
 * must give before they are used. */

#include <math.h>

#include "common.h"

/* Each step is rounded by itself. Comparisons may be vectorized, since nothing reads the processor's flags. */
#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#else
#pragma GCC optimize("O3", "fp-contract=off", "no-trapping-math")
#endif

enum { LEAST_SHARED_WORK = 1 << 15, CHUNK = 1 << 12 };
/* In the order of `FUNCTIONS` in exact/in_c.py. */
enum { EXP, SIGMOID, SILU, GELU_TANH, GELU };

#define PRAGMA(text) _Pragma(#text)
#define SHARED(work) PRAGMA(omp parallel for num_threads(threads) if (threads > 1 && work >= LEAST_SHARED_WORK))

INLINE int32_t bits_of(float value) { return (union { float value; int32_t bits; }){value}.bits; }
INLINE float float_of(uint32_t bits) { return (union { uint32_t bits; float value; }){bits}.value; }
INLINE float inverse(float step) { return float_of((254u << 23) - bits_of(step)); }

/* Sizes compare as their bits do, and a NaN is the largest. */
INLINE int32_t larger(int32_t peak, float value) {
    int32_t size = bits_of(value) & INT32_MAX;
    return size > peak ? size : peak;
}

/* To the nearest whole number, and a tie to the even one. From 2**23 on, a float is whole. */
INLINE float rounded(float x) {
    float size = fabsf(x);
    return copysignf(size < 0x1p23f ? size + 0x1p23f - 0x1p23f : size, x);
}

INLINE float exponential(float x) {
    float clamped = x < -86.5f ? -86.5f : x > 89.0f ? 89.0f : x;
    float shifted = clamped * (float)1.4426950408889634 + 0x1.8p23f, whole = shifted - 0x1.8p23f;
    float rest = clamped - whole * 0.693359375f + whole * (float)2.1219444e-4;
    float part = ((rest * (float)(1.0 / 5040) + (float)(1.0 / 720)) * rest + (float)(1.0 / 120)) * rest;
    part = (((part + (float)(1.0 / 24)) * rest + (float)(1.0 / 6)) * rest + 0.5f) * rest * rest + rest;
    float half = float_of(((uint32_t)bits_of(shifted) + 126) << 23);
    return x < -86.5f ? 0.0f : (part + 1.0f) * 2.0f * half;
}

INLINE float complementary_error(float x) {
    static const double series[] = {0.51079136, 0.68716085, 0.55893916,  0.14574893,  -0.17187142,
                                    -0.10313306, 0.09546629, 0.048958402, -0.060039803};
    float t = 2.0f / (fabsf(x) + 2.0f), tail = (float)series[8];
    PRAGMA(GCC unroll 8) for (int power = 7; power >= 0; power--) tail = tail * (t - 0.5f) + (float)series[power];
    tail = tail * t * exponential(-(x * x));
    return x < 0 ? 2.0f - tail : tail;
}

void exact_function(const float *source, float *result, int64_t count, int64_t code, int64_t threads) {
    SHARED(count) EACH(chunk, (count + CHUNK - 1) / CHUNK) {
        const float *restrict x = source + chunk * CHUNK;
        float *restrict y = result + chunk * CHUNK;
        int64_t size = count - chunk * CHUNK < CHUNK ? count - chunk * CHUNK : CHUNK;
        const float cubic = (float)-0.07135481627260025, linear = (float)-1.5957691216057308;
        if (code == EXP) EACH(at, size) y[at] = exponential(x[at]);
        if (code == SIGMOID) EACH(at, size) y[at] = 1.0f / (exponential(-x[at]) + 1.0f);
        if (code == SILU) EACH(at, size) y[at] = x[at] / (exponential(-x[at]) + 1.0f);
        if (code == GELU_TANH)
            EACH(at, size) y[at] = x[at] / (exponential((x[at] * x[at] * cubic + linear) * x[at]) + 1.0f);
        if (code == GELU) EACH(at, size) y[at] = complementary_error(x[at] * (float)-0.7071067811865476) * 0.5f * x[at];
    }
}

void exact_canonical(const float *source, float *result, int64_t count, int64_t threads) {
    SHARED(count) EACH(at, count) {
        float x = source[at];
        result[at] = float_of(x != x ? 0x7fc00000 : x == 0 ? 0 : bits_of(x));
    }
}

void exact_peaks(const float *source, float *peaks, int64_t rows, int64_t terms, int64_t threads) {
    SHARED(rows * terms) EACH(row, rows) {
        int32_t peak = 0;
        EACH(at, terms) peak = larger(peak, source[row * terms + at]);
        peaks[row] = float_of(peak);
    }
}

INLINE void split(const float *restrict x, float scale, int8_t *restrict least, int64_t gap, int64_t terms, int count) {
    EACH(at, terms) {
        /* Under a step that is NaN the digits mean nothing, but converting what is out of range is undefined. */
        float whole = rounded(x[at] * scale);
        uint32_t biased = (uint32_t)(int32_t)(fabsf(whole) < 0x1p31f ? whole : 0) + (0x808080 >> 8 * (4 - count));
        EACH(digit, count) least[digit * gap + at] = (biased >> 8 * digit) ^ (digit < count - 1 ? 128 : 0);
    }
}

void exact_digits(const float *source, const float *steps, int8_t *digits, int64_t rows, int64_t terms, int64_t count,
                  int64_t is_right, int64_t threads) {
    SHARED(rows * terms) EACH(row, rows) {
        int8_t *least = digits + (row * count + (is_right ? 0 : count - 1)) * terms;
        int64_t gap = is_right ? terms : -terms;
        if (count == 2) split(source + row * terms, inverse(steps[row]), least, gap, terms, 2);
        if (count == 3) split(source + row * terms, inverse(steps[row]), least, gap, terms, 3);
        if (count == 4) split(source + row * terms, inverse(steps[row]), least, gap, terms, 4);
    }
}

/* All but the last addition are exact, so the total is rounded once, as an int64 would be. */
INLINE void scale(const int32_t *const *parts, int64_t start, double step, const double *restrict others,
                  float *restrict result, int64_t columns, int count) {
    EACH(at, columns) {
        double total = parts[0][start + at];
        EACH(part, count - 1) total = total * 256 + parts[part + 1][start + at];
        result[at] = total * step * others[at];
    }
}

void exact_scaled(const int32_t *const *parts, const double *steps, const double *others, float *result,
                  int64_t stride, int64_t rows, int64_t columns, int64_t count, int64_t threads) {
    SHARED(rows * columns) EACH(row, rows) {
        if (count == 2) scale(parts, row * columns, steps[row], others, result + row * stride, columns, 2);
        if (count == 3) scale(parts, row * columns, steps[row], others, result + row * stride, columns, 3);
        if (count == 4) scale(parts, row * columns, steps[row], others, result + row * stride, columns, 4);
    }
}

/* One row of scores becomes whole weights. Returns their step. A score that is NaN counts as infinite. */
static float weigh(double *restrict row, const float *restrict mask, const float *restrict steps, double *total,
                   int64_t seen, float scale) {
    float peak = -INFINITY;
    if (mask) EACH(at, seen) row[at] = mask[at] == -INFINITY ? -INFINITY : (float)row[at] * scale + mask[at];
    else EACH(at, seen) row[at] = (float)row[at] * scale;
    PRAGMA(omp simd reduction(max : peak)) EACH(at, seen) {
        float score = row[at];
        score = score == score ? score : INFINITY;
        peak = score > peak ? score : peak;
    }
    float base = peak == -INFINITY ? 0 : peak;
    double sum = 0;
    int32_t most = 0;
    PRAGMA(omp simd reduction(+ : sum) reduction(max : most)) EACH(at, seen) {
        float weight = exponential((float)row[at] - base), folded = weight == 0 ? 0 : weight * steps[at];
        sum += rounded(weight * 0x1p35f);
        most = larger(most, folded);
        row[at] = folded;
    }
    int32_t exponent = ((uint32_t)most + (1 << 17)) >> 23 & 255;
    float step = float_of(((exponent > 36 ? exponent : 36) - 22) << 23), factor = inverse(step);
    EACH(at, seen) row[at] = rounded((float)row[at] * factor);
    *total = sum < 0x1p35 ? 1 : sum * 0x1p-35;
    return peak < INFINITY && most < bits_of(INFINITY) ? step : NAN;
}

/* `sizes` are those of the batch, groups, heads, rows and keys. `strides` are the mask's for the first four. */
void exact_weights(double *dots, const float *mask, const int64_t *positions, const float *steps, float *own_steps,
                   double *totals, const int64_t *sizes, const int64_t *strides, const float *scale, int64_t threads) {
    int64_t groups = sizes[1], heads = sizes[2], rows = sizes[3], keys = sizes[4];
    int64_t count = sizes[0] * groups * heads * rows;
    SHARED(count * keys) EACH(number, count) {
        int64_t row = number % rows, head = number / rows % heads, pair = number / rows / heads;
        int64_t offset = pair / groups * strides[0] + pair % groups * strides[1] + head * strides[2] + row * strides[3];
        int64_t seen = positions && positions[row] < keys ? positions[row] + 1 : keys;
        double *scores = dots + number * keys;
        own_steps[number] = weigh(scores, mask ? mask + offset : 0, steps + pair * keys, totals + number, seen, *scale);
        EACH(at, keys - seen) scores[seen + at] = 0;
    }
}
