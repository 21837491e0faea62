// The matrix products of matrices.py and int8.py, for AVX-512's dot products of bf16 pairs and of int8 quadruples.
//
// Both instructions take 32-bit words that hold neighbours along the summed axis. A tile of the result stays in
// registers while each word of its rows is broadcast against a row of a panel, which is the right-hand matrix's words
// for some columns, laid out step after step. Each sum has one order, whatever the count of threads.
#include <omp.h>
#include <stdlib.h>

#include "vectors.h"

#if defined(__AVX512VNNI__) && defined(__AVX512VL__) && defined(__AVX512BW__)
constexpr long TALL = 6, WIDE = 4, PANEL = WIDE * LANES;  // a tile has 24 of the 32 registers
constexpr long CACHED_WORDS = 1 << 17;                    // half of a core's second-level cache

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

    __attribute__((always_inline)) void add(uint32_t left, __m512i to_a, __m512i to_b, __m512i to_c, __m512i to_d) {
        const __m512i word = _mm512_set1_epi32(left);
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
        const __m512i a = _mm512_loadu_si512(panel), b = _mm512_loadu_si512(panel + LANES);
        const __m512i c = _mm512_loadu_si512(panel + 2 * LANES), d = _mm512_loadu_si512(panel + 3 * LANES);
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
    if (columns > PANEL / 2) tile_of<Dot, WIDE>(left, down, on, rows, panel, steps, inside);
    else tile_of<Dot, WIDE / 2>(left, down, on, rows, panel, steps, inside);
}

// int8

// In assembly, because GCC moves the sums between registers around the intrinsics.
struct Quadruples {
    typedef Ints Sums;
    INLINE Ints add(Ints sums, __m512i left, __m512i right) {
        asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
        return sums;
    }
};

// Writes a row as bytes from 1 to 255, where 128 is zero, and returns what one of them stands for.
template <class T> static float quantize(const T* row, long width, uint8_t* bytes) {
    Floats largest{}, not_finite{};
    for (long c = 0; c < width; c += LANES) {
        const Floats values = load(row + c, width - c);
        largest = larger(largest, larger(values, -values));
        not_finite += values * 0;
    }
    const float peak = max_of(largest), inverse = peak ? 127 / peak : 0;
    for (long c = 0; c < width; c += LANES) {
        const Ints levels = (Ints)_mm512_cvtps_epi32(load(row + c, width - c) * inverse) + 128;
        _mm_storeu_si128((__m128i*)(bytes + c), _mm512_cvtepi32_epi8((__m512i)levels));
    }
    return peak / 127 + sum_of(not_finite);
}

// `panels` is [outputs / 64, inputs / 4, 64, 4]. `offsets` is 128 times each output's sum of weights, which the shift
// of the inputs adds to its product.
template <class T>
static void int8_product(const T* x, long tokens, long inputs, const uint32_t* panels, const float* scales,
                         const int32_t* offsets, const T* bias, long outputs, T* y) {
    const long steps = parts(inputs, 4), stride = whole_vectors(inputs) / 4;
    const long at_once = (CACHED_WORDS / 2 / stride / TALL + 1) * TALL;  // tokens, to stay in the cache
    uint32_t* words = scratch<uint32_t>(0, tokens * stride);
    float* token_scales = scratch<float>(1, tokens);
#pragma omp parallel
    {
#pragma omp for schedule(static)
        for (long token = 0; token < tokens; token++)
            token_scales[token] = quantize(x + token * inputs, inputs, (uint8_t*)(words + token * stride));
#pragma omp for schedule(guided) collapse(2) nowait
        for (long first = 0; first < tokens; first += at_once)
            for (long column = 0; column < outputs; column += PANEL) {
                const uint32_t* panel = panels + column * steps;
                const long last = least(first + at_once, tokens), columns = outputs - column;
                const long ahead = parts(PANEL * steps, parts(last - first, TALL));  // words to fetch with each tile
                const uint32_t* coming = panel + PANEL * steps;
                for (long row = first; row < last; row += TALL, coming += ahead) {
                    for (long word = 0; word < least(ahead, 64 * LANES); word += LANES) __builtin_prefetch(coming + word, 0, 2);
                    const auto finish = [&](long r, long c, Ints sums) __attribute__((always_inline)) {
                        const Ints exact = sums - read<Ints>(offsets + column + c, LANES);
                        Floats values = __builtin_convertvector(exact, Floats) * token_scales[row + r] * load(scales + column + c);
                        if (bias) values += load(bias + column + c, columns - c);
                        store(y + (row + r) * outputs + column + c, values, columns - c);
                    };
                    tile<Quadruples>(words + row * stride, stride, 1, last - row, panel, steps, columns, finish);
                }
            }
    }
}

extern "C" {
EXPORT(int8_product)
}

// bf16

#if defined(__AVX512BF16__)
struct Couples {
    typedef Floats Sums;
    INLINE Floats add(Floats sums, __m512i left, __m512i right) {
        asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
        return sums;
    }
};

// Lays out [depth, columns], whose rows are `stride` apart, as panels of WIDTH columns.
template <long WIDTH> static void pack_rows(const bf16* from, long stride, long depth, long columns, uint32_t* panels) {
    const long steps = parts(depth, 2);
    for (long step = 0; step < steps; step++, from += 2 * stride) {
        const bool has_second = 2 * step + 1 < depth;
        for (long first = 0; first < columns; first += WIDTH)
            for (long c = first; c < first + WIDTH; c += LANES) {
                if (c % (2 * LANES) == 0) __builtin_prefetch(from + 16 * stride + c), __builtin_prefetch(from + 17 * stride + c);
                const Words words = widened(from + c, columns - c) | widened(from + stride + c, has_second ? columns - c : 0) << 16;
                write(panels + first * steps + step * WIDTH + c - first, words, LANES);
            }
    }
}

// The same for a matrix that lies as [columns, depth], with an even depth.
static void pack_columns(const bf16* from, long stride, long depth, long columns, uint32_t* panels) {
    const long steps = depth / 2;
    for (long c = 0; c < parts(columns, PANEL) * PANEL; c += LANES)
        for (long step = 0; step < steps; step += LANES) {
            Floats square[LANES];
            for (long i = 0; i < LANES; i++) {
                const bf16* words = from + (c + i) * stride + 2 * step;
                __builtin_prefetch(words + LANES * stride, 0, 2);
                square[i] = c + i < columns ? load((const float*)words, steps - step) : Floats{};
            }
            transpose_square(square);
            float* to = (float*)panels + c / PANEL * PANEL * steps + step * PANEL + c % PANEL;
            for (long i = 0; i < LANES; i++)
                if (step + i < steps) store(to + i * PANEL, square[i]);
        }
}

// A task packs its own columns. It has all the rows, unless threads would then be left without a task.
struct Tasks {
    long width, height, across, count;
    Tasks(long rows, long columns, long steps, long row_multiple) {
        const long threads = omp_get_max_threads(), most = CACHED_WORDS / steps / PANEL;
        across = parts(parts(columns, PANEL), most ? most : 1);
        width = parts(parts(columns, PANEL), across) * PANEL;
        across = parts(columns, width);
        height = parts(parts(rows, threads == 1 ? 1 : parts(2 * threads, across)), row_multiple) * row_multiple;
        count = across * parts(rows, height);
    }
};

// y = x @ weight.T + bias, for an even count of inputs. Either `output_stride` or `input_stride` of the weight is 1.
static void product(const bf16* x, long x_stride, long tokens, long inputs, const bf16* weight, long output_stride,
                    long input_stride, long outputs, const bf16* bias, bf16* y) {
    const long depth = 2 * parts(inputs / 2, parts(inputs, 2048));
    const Tasks tasks(tokens, outputs, depth / 2, TALL);
#pragma omp parallel for schedule(dynamic) if (tasks.count > 1)
    for (long task = 0; task < tasks.count; task++) {
        const long first_column = task % tasks.across * tasks.width, width = least(tasks.width, outputs - first_column);
        const long first_row = task / tasks.across * tasks.height, height = least(tasks.height, tokens - first_row);
        uint32_t* panels = scratch<uint32_t>(0, tasks.width * depth / 2);
        float* so_far = depth < inputs ? scratch<float>(1, height * tasks.width) : nullptr;
        for (long start = 0; start < inputs; start += depth) {
            const long deep = least(depth, inputs - start);
            const bf16* block = weight + first_column * output_stride + start * input_stride;
            if (input_stride == 1) pack_columns(block, output_stride, deep, width, panels);
            else pack_rows<PANEL>(block, input_stride, deep, width, panels);
            for (long row = 0; row < height; row += TALL)
                for (long column = 0; column < width; column += PANEL) {
                    const auto finish = [&](long r, long c, Floats sums) __attribute__((always_inline)) {
                        const long at = column + c, kept = (row + r) * tasks.width + at;
                        if (start) sums += load(so_far + kept);
                        if (start + deep < inputs) return store(so_far + kept, sums);
                        if (bias) sums += load(bias + first_column + at, width - at);
                        store(y + (first_row + row + r) * outputs + first_column + at, sums, width - at);
                    };
                    const uint32_t* words = (const uint32_t*)(x + (first_row + row) * x_stride + start);
                    tile<Couples>(words, x_stride / 2, 1, height - row, panels + column * deep / 2, deep / 2, width - column, finish);
                }
        }
    }
}

// total = left.T @ right, in fp32; or `+=`, unless the total `is_new`.
static void outer_products(const bf16* left, long left_stride, long rows, const bf16* right, long right_stride,
                           long columns, long tokens, float* total, long is_new) {
    constexpr long SLAB = 8 * TALL;  // columns of `left` that are packed at once
    const long depth = 2 * parts(parts(tokens, 2), parts(tokens, 512));
    const Tasks tasks(rows, columns, depth / 2, SLAB);
#pragma omp parallel for schedule(dynamic) if (tasks.count > 1)
    for (long task = 0; task < tasks.count; task++) {
        const long first_column = task % tasks.across * tasks.width, width = least(tasks.width, columns - first_column);
        const long first_row = task / tasks.across * tasks.height, last_row = least(first_row + tasks.height, rows);
        uint32_t* panels = scratch<uint32_t>(0, tasks.width * depth / 2);
        uint32_t* slabs = scratch<uint32_t>(1, 2 * SLAB * depth / 2);
        for (long start = 0; start < tokens; start += depth) {
            const long deep = least(depth, tokens - start), steps = parts(deep, 2);
            const bool adds = start || !is_new;
            pack_rows<PANEL>(right + start * right_stride + first_column, right_stride, deep, width, panels);
            for (long top = first_row; top < last_row; top += 2 * SLAB) {  // two slabs are whole lines of the cache
                const long height = least(2 * SLAB, last_row - top);
                pack_rows<SLAB>(left + start * left_stride + top, left_stride, deep, height, slabs);
                for (long column = 0; column < width; column += PANEL)
                    for (long row = 0; row < height; row += TALL) {
                        float* corner = total + (top + row) * columns + first_column + column;
                        for (long r = 0; r < TALL; r++)
                            for (long c = 0; c < PANEL; c += LANES) __builtin_prefetch(corner + r * columns + c, 1, 2);
                        const auto finish = [&](long r, long c, Floats sums) __attribute__((always_inline)) {
                            float* to = corner + r * columns + c;
                            store(to, adds ? sums + load(to, width - column - c) : sums, width - column - c);
                        };
                        const uint32_t* words = slabs + row / SLAB * SLAB * steps + row % SLAB;
                        tile<Couples>(words, 1, SLAB, height - row, panels + column * steps, steps, width - column, finish);
                    }
            }
        }
    }
}

extern "C" {
void *product_bf16 = (void*)product, *outer_products_bf16 = (void*)outer_products;
}
#endif
#endif
