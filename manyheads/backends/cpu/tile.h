// The inner loop of our matrix products.
//
// It works on 32-bit words, each of which holds one value or a few neighbours along the summed axis. A tile of the
// result stays in registers while each word of its rows is broadcast against a row of a panel, which is the right-hand
// matrix's words for some columns, laid out step after step. Each sum has one order, whatever the count of threads and
// whatever the other rows are. A `Dot` says how the values of two words are multiplied and added.
#include <omp.h>
#include <stdlib.h>

#include "vectors.h"

#if defined(__AVX512F__)
constexpr long WIDE = 4, CACHED_WORDS = 1 << 17;  // a tile has 24 of the 32 registers
#else
constexpr long WIDE = 2, CACHED_WORDS = 1 << 16;  // and here 12 of the 16
#endif
constexpr long TALL = 6, PANEL = WIDE * LANES;  // CACHED_WORDS is half of a core's second-level cache

INLINE long parts(long count, long size) { return (count + size - 1) / size; }

// Memory of this thread's that is kept for its next product. `which` tells apart those that one product needs.
template <class T> static T* scratch(int which, long count) {
    static thread_local struct Room { void* memory; long bytes; ~Room() { free(memory); } } rooms[2];
    Room& room = rooms[which];
    if (const long bytes = parts(count * sizeof(T), 64) * 64; bytes > room.bytes) {
        free(room.memory);
        room.memory = aligned_alloc(64, room.bytes = bytes);
    }
    return (T*)room.memory;
}

// One row of a tile. Its vectors have names, because GCC would keep an array of them in memory.
template <class Dot, int VECTORS> struct TileRow {
    typename Dot::Sums a{}, b{}, c{}, d{};

    __attribute__((always_inline)) void add(uint32_t left, Words to_a, Words to_b, Words to_c, Words to_d) {
        const Words word = left + Words{};
        a = Dot::add(a, word, to_a), b = Dot::add(b, word, to_b);
        if (VECTORS > 2) c = Dot::add(c, word, to_c), d = Dot::add(d, word, to_d);
    }

    template <class Finish> __attribute__((always_inline)) void finish(long row, long rows, Finish finish) const {
        if (row >= rows) return;
        finish(row, 0, a), finish(row, LANES, b);
        if (VECTORS > 2) finish(row, 2 * LANES, c), finish(row, 3 * LANES, d);
    }
};

// Word `step` of row `row` of the left-hand matrix is at `left[row * down + step * on]`. `finish` is given each vector
// of sums, with its row and its first column.
template <class Dot, int VECTORS, class Finish>
INLINE void tile_of(const uint32_t* left, long down, long on, long rows, const uint32_t* panel, long steps, Finish finish) {
    TileRow<Dot, VECTORS> r0, r1, r2, r3, r4, r5;
    const auto start = [&](long row) { return least(row, rows - 1) * down; };  // rows past the last repeat it
    const long s1 = start(1), s2 = start(2), s3 = start(3), s4 = start(4), s5 = start(5);
    for (const uint32_t* end = panel + steps * PANEL; panel < end; left += on, panel += PANEL) {
        const Words a = read<Words>(panel, LANES), b = read<Words>(panel + LANES, LANES);
        const Words c = read<Words>(panel + (WIDE - 2) * LANES, LANES), d = read<Words>(panel + (WIDE - 1) * LANES, LANES);
        r0.add(left[0], a, b, c, d), r1.add(left[s1], a, b, c, d), r2.add(left[s2], a, b, c, d);
        r3.add(left[s3], a, b, c, d), r4.add(left[s4], a, b, c, d), r5.add(left[s5], a, b, c, d);
    }
    r0.finish(0, rows, finish), r1.finish(1, rows, finish), r2.finish(2, rows, finish);
    r3.finish(3, rows, finish), r4.finish(4, rows, finish), r5.finish(5, rows, finish);
}

template <class Dot, class Finish>
INLINE void tile(const uint32_t* left, long down, long on, long rows, const uint32_t* panel, long steps, long columns,
                 Finish finish) {
    const auto inside = [&](long r, long c, typename Dot::Sums sums) __attribute__((always_inline)) {
        if (c < columns) finish(r, c, sums);
    };
    if (columns > 2 * LANES) tile_of<Dot, WIDE>(left, down, on, rows, panel, steps, inside);
    else tile_of<Dot, 2>(left, down, on, rows, panel, steps, inside);
}

// Two bf16 values in a word.
struct Couples {
    typedef Floats Sums;
    INLINE Floats add(Floats sums, Words left, Words right) {
#if defined(__AVX512BF16__)
        // In assembly, because GCC moves the sums between registers around the intrinsic.
        asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
        return sums;
#else
        sums += (Floats)(left << 16) * (Floats)(right << 16);
        return sums + (Floats)(left & 0xffff0000) * (Floats)(right & 0xffff0000);
#endif
    }
};
