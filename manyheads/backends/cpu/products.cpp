// The matrix products of matrices.py, which training takes in bf16 on a CPU that has AVX-512's instructions for it.
#include "tile.h"

#if defined(__AVX512BF16__) && defined(__AVX512VL__) && defined(__AVX512BW__)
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
