/* What the C files of this folder share. */

#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define EACH(index, count) for (int64_t index = 0; index < (count); index++)
#define UNROLLED(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); index++)

INLINE int64_t least(int64_t one, int64_t other) { return one < other ? one : other; }
