/* Float32 matmuls on Intel's AMX tiles, which multiply bfloat16 sixteen times as fast as AVX-512 does float32.
 *
 * Three bfloat16 parts add up to a float32 exactly. Of the nine products of parts, the three smallest are together at
 * most one float32 rounding, and are left out. Sums are float32. No result depends on the number of threads. */

#include "common.h"

#if !defined(EMULATED_TILES) && !(defined(__AMX_BF16__) && defined(__linux__) && !defined(__clang__))
int tiles_start(void) { return 0; }
#else
#ifdef EMULATED_TILES
int tiles_start(void) { return 1; }
#else
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>
enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
int tiles_start(void) { return !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA); }
#endif

/* A step multiplies SIDE rows by SIDE columns over SIDE terms. A block of the right operand stays in the L2 cache. */
enum { LANES = 16, SIDE = 32, PARTS = 3, BLOCK_TERMS = 256, BLOCK_COLUMNS = 512 };
enum { PACKING_COST = 64 }; /* the products that take as long as splitting a number */
/* Tiles count a subnormal number as zero, so operands are scaled up. No sum overflows below 2^32. */
#define SCALE 0x1p24f
#define TOO_LARGE 0x4f800000u /* the bits of 2^32 */

#define FENCE() __asm__ volatile("" ::: "memory") /* GCC does not know what memory a tile's load or store touches */

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef Words Tile[LANES];
typedef Tile Step[PARTS][2];
/* A line is a row of the left operand or a column of the right. */
typedef struct { const float *data; int64_t lines, terms, line_stride, term_stride; } Operand;
/* Cache lines that will be needed soon: `count` runs of `length` numbers. */
typedef struct { const float *data; int64_t count, length, stride, at; } Ahead;

static const struct { uint8_t palette, unused[15]; uint16_t bytes[16]; uint8_t rows[16]; } SHAPES = {
    1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
static __thread Step packed[1 + BLOCK_COLUMNS / SIDE][BLOCK_TERMS / SIDE];

INLINE int64_t steps_in(int64_t size) { return (size + SIDE - 1) / SIDE; }

/* The size of equal parts, in whole steps. */
INLINE int64_t share_of(int64_t size, int64_t parts) { return SIDE * steps_in((size + parts - 1) / parts); }

INLINE Operand part_of(Operand whole, int64_t line, int64_t lines, int64_t term, int64_t terms) {
    return (Operand){whole.data + line * whole.line_stride + term * whole.term_stride, least(lines, whole.lines - line),
                     least(terms, whole.terms - term), whole.line_stride, whole.term_stride};
}

INLINE void fetch(Ahead *ahead, int count) {
    for (; count && ahead->count > 0; count--) {
        __builtin_prefetch(ahead->data + ahead->at, 0, 2);
        if ((ahead->at += LANES) >= ahead->length) ahead->data += ahead->stride, ahead->at = 0, ahead->count--;
    }
}

INLINE Ahead ahead_of(Operand part) {
    return part.term_stride == 1 ? (Ahead){part.data, part.lines, part.terms, part.line_stride}
                                 : (Ahead){part.data, part.lines > 0 ? part.terms : 0, part.lines, part.term_stride};
}

INLINE void load_square(Floats *rows, const float *data, int64_t stride, int is_turned) {
    const Words low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    UNROLLED(row, LANES) rows[row] = *(const Floats *)(data + row * stride);
    if (!is_turned) return;
    UNROLLED(round, 4) {
        Floats mixed[LANES];
        UNROLLED(row, LANES) mixed[row] = __builtin_shuffle(rows[row / 2], rows[row / 2 + 8], low + row % 2 * 8);
        UNROLLED(row, LANES) rows[row] = mixed[row];
    }
}

/* Up to LANES lines of a step. A word holds terms t and t + LANES; a left tile has a row for each line, and a right one
 * for each t. The top bit of a returned word says that a number is too large, or is none. */
static Words pack_tiles(Operand part, int is_left, Step step, int half) {
    float padded[LANES][SIDE];
    if (part.lines < LANES || part.terms < SIDE || (part.term_stride != 1 && part.line_stride != 1)) {
        memset(padded, 0, sizeof padded);
        EACH(line, part.lines) EACH(term, part.terms)
            padded[line][term] = part.data[line * part.line_stride + term * part.term_stride];
        part = (Operand){*padded, LANES, SIDE, SIDE, 1};
    }
    int is_by_lines = part.term_stride == 1;
    Floats rows[2][LANES];
    Words faults = {0};
    EACH(at, 2) load_square(rows[at], part.data + at * LANES * part.term_stride,
                            is_by_lines ? part.line_stride : part.term_stride, is_by_lines != is_left);
    EACH(row, LANES) {
        Floats rest[2] = {rows[0][row] * SCALE, rows[1][row] * SCALE};
        UNROLLED(at, 2) faults |= ((Words)rows[at][row] & 0x7fffffff) + (0x80000000u - TOO_LARGE);
        UNROLLED(level, PARTS) {
            Words taken[2];
            UNROLLED(at, 2) {
                taken[at] = level < PARTS - 1 ? ((Words)rest[at] + 0x8000) & 0xffff0000 : (Words)rest[at];
                rest[at] -= (Floats)taken[at];
            }
            step[level][half][row] = taken[0] >> 16 | taken[1];
        }
    }
    return faults;
}

/* In the order of the operand's memory. Returns whether the tiles can take its numbers. */
static int pack(Operand block, int is_left, Step (*panels)[BLOCK_TERMS / SIDE]) {
    int64_t halves = 2 * steps_in(block.lines), steps = steps_in(block.terms), is_by_lines = block.term_stride == 1;
    Words faults = {0};
    EACH(outer, is_by_lines ? halves : steps) {
        Ahead ahead = ahead_of(is_by_lines ? part_of(block, (outer + 1) * LANES, LANES, 0, block.terms)
                                           : part_of(block, 0, block.lines, (outer + 1) * SIDE, SIDE));
        EACH(inner, is_by_lines ? steps : halves) {
            int64_t half = is_by_lines ? outer : inner, step = is_by_lines ? inner : outer;
            if (!is_left) fetch(&ahead, SIDE);
            Operand part = part_of(block, half * LANES, LANES, step * SIDE, SIDE);
            faults |= pack_tiles(part, is_left, panels[half / 2][step], half % 2);
        }
    }
    EACH(lane, LANES) if (faults[lane] >> 31) return 0;
    return 1;
}

/* Tiles 0 to 3 hold the sums, 4 and 5 the left operand, and 6 and 7 the right. */
#define WITH_LEFT(part) \
    _tile_loadd(4, part[0], 64); _tile_dpbf16ps(0, 4, 6); _tile_dpbf16ps(1, 4, 7); \
    _tile_loadd(5, part[1], 64); _tile_dpbf16ps(2, 5, 6); _tile_dpbf16ps(3, 5, 7)
#define WITH_RIGHT(part) \
    _tile_loadd(6, part[0], 64); _tile_dpbf16ps(0, 4, 6); _tile_dpbf16ps(2, 5, 6); \
    _tile_loadd(7, part[1], 64); _tile_dpbf16ps(1, 4, 7); _tile_dpbf16ps(3, 5, 7)

INLINE void multiply(Step *left, Step *right, int64_t steps, float sums[SIDE][SIDE], Ahead *source, Ahead target) {
    FENCE();
    _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
    EACH(step, steps) {
        _tile_loadd(6, right[step][0][0], 64); _tile_loadd(7, right[step][0][1], 64);
        WITH_LEFT(left[step][2]);
        WITH_LEFT(left[step][1]);
        fetch(source, 4);
        WITH_RIGHT(right[step][1]);
        WITH_LEFT(left[step][0]);
        fetch(&target, 8);
        WITH_RIGHT(right[step][2]);
        WITH_RIGHT(right[step][0]);
    }
    _tile_stored(0, &sums[0][0], 4 * SIDE); _tile_stored(1, &sums[0][LANES], 4 * SIDE);
    _tile_stored(2, &sums[LANES][0], 4 * SIDE); _tile_stored(3, &sums[LANES][LANES], 4 * SIDE);
    FENCE();
}

/* target = sums + base, where the base is the target itself, a bias, or zeros. */
INLINE void deliver(float *target, int64_t stride, int64_t rows, int64_t columns, float sums[SIDE][SIDE],
                    const float *base, int64_t base_stride) {
    const float back = 1 / (SCALE * SCALE);
    for (int64_t row = 0; row < rows; row++, target += stride, base += base_stride) {
        if (columns == SIDE)
            UNROLLED(at, 2) ((Floats *)target)[at] = ((Floats *)sums[row])[at] * back + ((Floats *)base)[at];
        else
            EACH(column, columns) target[column] = sums[row][column] * back + base[column];
    }
}

static int own_product(Operand left, Operand right, const float *bias, float *result, int64_t stride) {
    static const float zeros[SIDE];
    float sums[SIDE][SIDE] __attribute__((aligned(64)));
    Step (*panels)[BLOCK_TERMS / SIDE] = packed;
    if (left.lines <= 0 || right.lines <= 0) return 1;
    int64_t width = share_of(right.lines, (right.lines + BLOCK_COLUMNS - 1) / BLOCK_COLUMNS);
    for (int64_t first = 0; first < right.lines; first += width)
        for (int64_t term = 0; term < left.terms; term += BLOCK_TERMS) {
            Operand block = part_of(right, first, width, term, BLOCK_TERMS);
            if (!pack(block, 0, panels + 1)) return 0;
            for (int64_t row = 0; row < left.lines; row += SIDE) {
                Operand panel = part_of(left, row, SIDE, term, BLOCK_TERMS);
                Ahead next = ahead_of(part_of(left, row + SIDE, SIDE, term, BLOCK_TERMS));
                if (!pack(panel, 1, panels)) return 0;
                EACH(at, steps_in(block.lines)) {
                    int64_t column = first + at * SIDE, columns = least(SIDE, block.lines - at * SIDE);
                    float *target = result + row * stride + column;
                    multiply(panels[0], panels[1 + at], steps_in(block.terms), sums, &next,
                             (Ahead){target, panel.lines, columns, stride});
                    deliver(target, stride, panel.lines, columns, sums, term ? target : bias ? bias + column : zeros,
                            term ? stride : 0);
                }
            }
        }
    return 1;
}

/* The threads' grid on the result, such that each multiplies and packs the least. */
static int64_t bands_for(int64_t rows, int64_t columns, int64_t threads) {
    int64_t best = 1, least_cost = INT64_MAX;
    for (int64_t bands = 1; bands <= threads; bands++) {
        int64_t height = share_of(rows, bands), width = share_of(columns, threads / bands);
        int64_t cost = height * width + PACKING_COST * (height + width);
        if (cost < least_cost) best = bands, least_cost = cost;
    }
    return best;
}

/* Returns 0, and leaves the result unfinished, if a number is not finite or is 2^32 or more. */
int tiles_product(const Operand *left, const Operand *right, const float *bias, float *result, int64_t threads) {
    int64_t bands = bands_for(left->lines, right->lines, threads), across = threads / bands;
    int64_t height = share_of(left->lines, bands), width = share_of(right->lines, across);
    int is_done = 1;
#pragma omp parallel for num_threads(threads) if (threads > 1) reduction(& : is_done)
    EACH(cell, bands * across) {
        int64_t row = cell / across * height, column = cell % across * width;
        _tile_loadconfig(&SHAPES);
        is_done &= own_product(part_of(*left, row, height, 0, left->terms),
                               part_of(*right, column, width, 0, left->terms),
                               bias ? bias + column : 0, result + row * right->lines + column, right->lines);
        _tile_release();
    }
    return is_done;
}
#endif
