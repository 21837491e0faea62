// The matrix products of panels.py, for decoding: the weight is laid out as panels once.
#include "tile.h"

// One fp32 value in a word.
struct Singles {
    typedef Floats Sums;
    INLINE Floats add(Floats sums, Words left, Words right) { return sums + (Floats)left * (Floats)right; }
};

// Multiplies the rows of `words`, `stride` apart, by every panel. `finish` is given each vector of sums, with its token
// and its first output. All the threads of a team call this.
template <class Dot, class Finish>
INLINE void by_panels(const uint32_t* words, long stride, long tokens, const uint32_t* panels, long steps, long outputs,
                      Finish finish) {
    const long at_once = (CACHED_WORDS / 2 / stride / TALL + 1) * TALL;  // tokens, to stay in the cache
#pragma omp for schedule(guided) collapse(2) nowait
    for (long first = 0; first < tokens; first += at_once)
        for (long column = 0; column < outputs; column += PANEL) {
            const uint32_t* panel = panels + column * steps;
            const long last = least(first + at_once, tokens);
            const long ahead = parts(PANEL * steps, parts(last - first, TALL));  // words to fetch with each tile
            const uint32_t* coming = panel + PANEL * steps;
            for (long row = first; row < last; row += TALL, coming += ahead) {
                for (long word = 0; word < least(ahead, 1024); word += 16) __builtin_prefetch(coming + word, 0, 2);
                const auto in_place = [&](long r, long c, typename Dot::Sums sums) __attribute__((always_inline)) {
                    finish(row + r, column + c, sums);
                };
                tile<Dot>(words + row * stride, stride, 1, last - row, panel, steps, outputs - column, in_place);
            }
        }
}

template <class T> struct DotOf { typedef Singles Dot; };
template <> struct DotOf<bf16> { typedef Couples Dot; };

// y = x @ weight.T + bias. A row of `x` is `steps` whole words.
template <class T>
static void panel_product(const T* x, long tokens, long steps, const uint32_t* panels, const T* bias, long outputs, T* y) {
    const auto finish = [=](long token, long output, Floats sums) __attribute__((always_inline)) {
        if (bias) sums += load(bias + output, outputs - output);
        store(y + token * outputs + output, sums, outputs - output);
    };
#pragma omp parallel
    by_panels<typename DotOf<T>::Dot>((const uint32_t*)x, steps, tokens, panels, steps, outputs, finish);
}

extern "C" {
long panel_width = PANEL;
EXPORT(panel_product)
}

// int8. Both ways give the same sums, since neither rounds.

#if defined(__AVX512VNNI__) || defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__))
#if defined(__AVX512VNNI__)
// Four bytes in a word. The instruction takes the tokens' as unsigned, so they are shifted.
struct Levels {
    typedef Ints Sums;
    typedef uint8_t Level;
    static constexpr int SHIFT = 128;
    INLINE Ints add(Ints sums, Words left, Words right) {
        asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
        return sums;
    }
};
#else
// Two 16-bit values in a word. AVX2's instruction for bytes is no faster, and its sums can overflow.
struct Levels {
    typedef Ints Sums;
    typedef int16_t Level;
    static constexpr int SHIFT = 0;
    INLINE Ints add(Ints sums, Words left, Words right) {
        Ints products;
        asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(left), "v"(right));
        return sums;
    }
};
#endif

typedef Levels::Level LevelVector __attribute__((vector_size(sizeof(Levels::Level) * LANES)));
constexpr long LEVELS_A_WORD = 4 / sizeof(Levels::Level);

// Writes a row as levels from -127 to 127, plus the shift, and returns what one level stands for.
template <class T> static float quantize(const T* row, long width, Levels::Level* levels) {
    constexpr float ROUNDER = 12582912;  // 1.5 * 2^23: a sum of this size has no bits for a fraction
    Floats largest{}, not_finite{};
    EACH_VECTOR(c, width) {
        const Floats values = load(row + c, width - c);
        largest = larger(largest, larger(values, -values));
        not_finite += values * 0;
    }
    const float peak = max_of(largest), inverse = peak ? 127 / peak : 0;
    EACH_VECTOR(c, width) {
        Floats scaled = load(row + c, width - c) * inverse;
        asm("" : "+v"(scaled));  // fused with the sum below, a product near a half could round the other way
        const Ints nearest = __builtin_convertvector(scaled + ROUNDER - ROUNDER, Ints);
        write(levels + c, __builtin_convertvector(nearest + Levels::SHIFT, LevelVector), LANES);
    }
    return peak / 127 + sum_of(not_finite);
}

// `weight_sums` has each output's sum of levels, by which the tokens' shift moves its product.
template <class T>
static void int8_product(const T* x, long tokens, long inputs, const uint32_t* panels, const float* scales,
                         const int32_t* weight_sums, const T* bias, long outputs, T* y) {
    const long steps = parts(inputs, LEVELS_A_WORD), stride = whole_vectors(inputs) / LEVELS_A_WORD;
    uint32_t* words = scratch<uint32_t>(0, tokens * stride);
    float* token_scales = scratch<float>(1, tokens);
    const auto finish = [=](long token, long output, Ints sums) __attribute__((always_inline)) {
        const Ints exact = sums - Levels::SHIFT * read<Ints>(weight_sums + output, LANES);
        Floats values = __builtin_convertvector(exact, Floats) * token_scales[token] * load(scales + output);
        if (bias) values += load(bias + output, outputs - output);
        store(y + token * outputs + output, values, outputs - output);
    };
#pragma omp parallel
    {
#pragma omp for schedule(static)
        for (long token = 0; token < tokens; token++)
            token_scales[token] = quantize(x + token * inputs, inputs, (Levels::Level*)(words + token * stride));
        by_panels<Levels>(words, stride, tokens, panels, steps, outputs, finish);
    }
}

extern "C" {
long levels_a_word = LEVELS_A_WORD;
EXPORT(int8_product)
}
#endif
