// The matmul and the attention of invariant numerics on a CPU. The order of each sum depends only on its own terms.

#include <math.h>
#include <stdlib.h>

#include "common.h"

#if defined(__AVX512F__)
enum { LANES = 16, COLUMNS = 6 };
#elif defined(__AVX__)
enum { LANES = 8, COLUMNS = 3 };
#else
enum { LANES = 4, COLUMNS = 3 };
#endif
enum { ROWS = 4, PANEL = 128 };  // a panel of rows stays in the cache while all columns pass

typedef float Lanes __attribute__((vector_size(4 * LANES), aligned(4)));
typedef float Four __attribute__((vector_size(16)));

INLINE float sum_of(Lanes lanes) {
  Four parts[LANES / 4];
  memcpy(parts, &lanes, sizeof lanes);
  for (int at = 1; at < LANES / 4; at++) parts[0] += parts[at];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// A block at an edge repeats its last row or column, so that all results come from the same instructions.
static void block(float *out, const float *left, const float *right, int64_t height, int64_t width, int64_t columns,
                  int64_t terms) {
  Lanes totals[ROWS][COLUMNS] = {};
  for (int64_t term = 0; term < terms; term += LANES)
    UNROLLED(column, COLUMNS) {
      Lanes weights = *(const Lanes *)(right + least(column, width - 1) * terms + term);
      UNROLLED(row, ROWS)
        totals[row][column] += *(const Lanes *)(left + least(row, height - 1) * terms + term) * weights;
    }
  UNROLLED(row, ROWS)
    UNROLLED(column, COLUMNS)
      if (row < height && column < width) out[row * columns + column] = sum_of(totals[row][column]);
}

// Both operands are dense, with the terms last. Their count is a multiple of 16.
void invariant_matmul(float *out, const float *left, const float *right, int64_t rows, int64_t columns, int64_t terms,
                      int64_t threads) {
#pragma omp parallel for collapse(2) num_threads(threads) if (threads > 1)
  for (int64_t top = 0; top < rows; top += PANEL)
    for (int64_t column = 0; column < columns; column += COLUMNS)
      for (int64_t row = top; row < least(rows, top + PANEL); row += ROWS)
        block(out + row * columns + column, left + row * terms, right + column * terms, rows - row, columns - column,
              columns, terms);
}

// Queries and results are dense (tokens, heads, width), and widths are multiples of 16. Keys and values are
// (sequences, groups, length, width), with the given strides. A token's span is its sequence, its first key and its
// last. The mask, which may be null, is (sequences, heads, queries, length).
void invariant_attention(float *out, float *sums, const float *query, const float *key, const float *value,
                         const float *mask, const int64_t *spans, const int64_t *strides, double scale, int64_t tokens,
                         int64_t queries, int64_t heads, int64_t repeats, int64_t length, int64_t width,
                         int64_t value_width, int64_t threads) {
#pragma omp parallel num_threads(threads) if (threads > 1)
  {
    float *scores = malloc(length * sizeof(float));
    double mixed[value_width];
#pragma omp for collapse(2) schedule(static, 8)
    for (int64_t head = 0; head < heads; head++)
      for (int64_t token = 0; token < tokens; token++) {
        int64_t sequence = spans[3 * token], first = spans[3 * token + 1], last = spans[3 * token + 2];
        int64_t place = token * heads + head;
        int64_t biases = sequence * strides[6] + head * strides[7] + token % queries * strides[8];
        const float *keys = key + sequence * strides[0] + head / repeats * strides[1];
        const float *values = value + sequence * strides[3] + head / repeats * strides[4];
        float peak = -INFINITY;
        for (int64_t at = first; at <= last; at++) {
          Lanes dot = {};
          for (int64_t term = 0; term < width; term += LANES)
            dot += *(const Lanes *)(query + place * width + term) * *(const Lanes *)(keys + at * strides[2] + term);
          scores[at] = sum_of(dot) * scale;
          if (mask) scores[at] += mask[biases + at * strides[9]];
          peak = scores[at] > peak ? scores[at] : peak;
        }
        double total = 0;
        memset(mixed, 0, sizeof mixed);
        for (int64_t at = first; at <= last; at++) {
          double weight = scores[at] == -INFINITY ? 0 : expf(scores[at] - peak);
          if (weight == 0) continue;
          total += weight;
#pragma omp simd
          for (int64_t term = 0; term < value_width; term++) mixed[term] += weight * values[at * strides[5] + term];
        }
        // A query that sees no key gets zeros, as in PyTorch.
        for (int64_t term = 0; term < value_width; term++)
          out[place * value_width + term] = total == 0 ? 0 : mixed[term] / total;
        sums[place] = total == 0 ? 0 : peak + log(total);
      }
    free(scores);
  }
}
