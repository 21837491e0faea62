// The kernels of fused.py for masks, norms, gates and rotations. Each has a twin in plain torch, which the tests hold it to.
#include "vectors.h"

// Draws a mask's bits from PCG64, as `skip_ahead_mask` in ../noise.py does: each of its words decides four elements.
// `generator` is the state and the increment, with the low half of each first. The count of elements is a multiple of 4.
static void draw_mask(uint8_t* keep, long count, const uint64_t* generator, long threshold) {
    typedef unsigned __int128 Wide;
    constexpr long STREAMS = 4, WORDS = 64;  // one stream's products would each wait for the last
    const Wide multiplier = (Wide)2549297995355413924u << 64 | 4865540595714422341u;
    const Wide increment = (Wide)generator[3] << 64 | generator[2];
    Wide states[STREAMS], state = (Wide)generator[1] << 64 | generator[0], leap = 1, leap_increment = 0;
    for (Wide& own : states) {
        own = state = state * multiplier + increment;
        leap *= multiplier, leap_increment = leap_increment * multiplier + increment;
    }
    for (long first = 0; first < count; first += 4 * WORDS) {
        uint64_t words[WORDS];
        for (long w = 0; w < WORDS; w += STREAMS)
            for (long s = 0; s < STREAMS; s++) {
                const uint64_t folded = states[s] >> 64 ^ states[s], turn = states[s] >> 122;
                words[w + s] = folded >> turn | folded << (-turn & 63);
                states[s] = states[s] * leap + leap_increment;
            }
        uint16_t levels[4 * WORDS];
        memcpy(levels, words, sizeof levels);
        uint8_t is_kept[4 * WORDS];
        for (long i = 0; i < 4 * WORDS; i++) is_kept[i] = levels[i] >= (uint16_t)threshold;
        for (long byte = 0; byte < least(WORDS / 2, (count - first + 7) / 8); byte++) {
            uint64_t eight;
            memcpy(&eight, is_kept + 8 * byte, 8);
            keep[first / 8 + byte] = eight * 0x0102040810204080u >> 56;  // it gathers the lowest bit of each byte
        }
    }
}

// total = x.sum(0), in fp32; or `+=`, unless the total `is_new`.
template <class T> static void column_sums(const T* x, long rows, long width, float* total, long is_new) {
    constexpr long STRIP = 512;  // columns of one thread, whose sums stay in the first-level cache
    IN_PARALLEL for (long first = 0; first < width; first += STRIP) {
        const long columns = least(STRIP, width - first);
        Floats sums[STRIP / LANES] = {};
        for (long r = 0; r < rows; r++)
            EACH_VECTOR(c, columns) sums[c / LANES] += load(x + r * width + first + c, columns - c);
        EACH_VECTOR(c, columns)
            store(total + first + c, is_new ? sums[c / LANES] : sums[c / LANES] + load(total + first + c, columns - c), columns - c);
    }
}

// `keep` has a bit for each element, lowest first.
template <class T> static void masked(const T* x, const uint8_t* keep, const T* add_to, long count, float scale, T* y) {
    IN_PARALLEL EACH_VECTOR(i, count) {
        const int bits = (keep[i >> 3] | keep[least(i + LANES - 1, count - 1) >> 3] << 8) >> (i & 7);
        const Floats kept = load(x + i, count - i) * ((bits & 1 << lane_numbers()) != 0 ? all(scale) : Floats{});
        store(y + i, add_to ? kept + load(add_to + i, count - i) : kept, count - i);
    }
}

struct Moments { float mean, inverse_deviation; };

template <class T> INLINE Moments moments_of(const T* row, long width, float eps) {
    Floats sums{}, squares{};
    EACH_VECTOR(c, width) sums += load(row + c, width - c);
    const float mean = sum_of(sums) / width;
    EACH_VECTOR(c, width) {
        Floats centred = lane_numbers() < (int)(width - c) ? load(row + c, width - c) - mean : Floats{};
        squares += centred * centred;
    }
    return {mean, 1 / __builtin_sqrtf(sum_of(squares) / width + eps)};
}

template <class T>
static void layer_norm(const T* x, const T* weight, const T* bias, long rows, long width, float eps, T* y) {
    IN_PARALLEL for (long r = 0; r < rows; r++) {
        const Moments moments = moments_of(x + r * width, width, eps);
        EACH_VECTOR(c, width) {
            const long left = width - c;
            Floats normal = (load(x + r * width + c, left) - moments.mean) * moments.inverse_deviation;
            store(y + r * width + c, normal * load(weight + c, left) + load(bias + c, left), left);
        }
    }
}

// `sums` is [runs of rows, 2, width]: each run's part of the weight's gradient, and of the bias's.
template <class T>
static void layer_norm_backward(const T* x, const T* weight, const T* grad, long rows, long width, float eps, long run,
                                T* grad_x, float* sums) {
    IN_PARALLEL for (long first = 0; first < rows; first += run) {
        float *grad_weight = sums + first / run * 2 * width, *grad_bias = grad_weight + width;
        for (long at = first * width; at < least(first + run, rows) * width; at += width) {
            const Moments moments = moments_of(x + at, width, eps);
            const auto normal = [&](long c) { return (load(x + at + c, width - c) - moments.mean) * moments.inverse_deviation; };
            Floats totals{}, products{};
            EACH_VECTOR(c, width) {
                const long left = width - c;
                Floats given = load(grad + at + c, left), scaled = given * load(weight + c, left);
                totals += scaled, products += scaled * normal(c);
                store(grad_weight + c, load(grad_weight + c, left) + given * normal(c), left);
                store(grad_bias + c, load(grad_bias + c, left) + given, left);
            }
            const float mean = sum_of(totals) / width, slope = sum_of(products) / width;
            EACH_VECTOR(c, width) {
                Floats scaled = load(grad + at + c, width - c) * load(weight + c, width - c);
                store(grad_x + at + c, (scaled - mean - normal(c) * slope) * moments.inverse_deviation, width - c);
            }
        }
    }
}

template <class T> INLINE float inverse_rms(const T* row, long width, float eps) {
    Floats squares{};
    EACH_VECTOR(c, width) squares += load(row + c, width - c) * load(row + c, width - c);
    return 1 / __builtin_sqrtf(sum_of(squares) / width + eps);
}

template <class T> static void rms_norm(const T* x, const T* weight, long rows, long width, float eps, T* y) {
    IN_PARALLEL for (long at = 0; at < rows * width; at += width) {
        const float inverse = inverse_rms(x + at, width, eps);
        EACH_VECTOR(c, width) store(y + at + c, load(x + at + c, width - c) * inverse * load(weight + c, width - c), width - c);
    }
}

// `sums` is [runs of rows, width]: each run's part of the weight's gradient.
template <class T>
static void rms_norm_backward(const T* x, const T* weight, const T* grad, long rows, long width, float eps, long run,
                              T* grad_x, float* sums) {
    IN_PARALLEL for (long first = 0; first < rows; first += run) {
        float* grad_weight = sums + first / run * width;
        for (long at = first * width; at < least(first + run, rows) * width; at += width) {
            const float inverse = inverse_rms(x + at, width, eps);
            Floats products{};
            EACH_VECTOR(c, width) {
                const long left = width - c;
                const Floats product = load(grad + at + c, left) * load(x + at + c, left) * inverse;
                products += product * load(weight + c, left);
                store(grad_weight + c, load(grad_weight + c, left) + product, left);
            }
            const float slope = sum_of(products) / width;
            EACH_VECTOR(c, width) {
                const Floats scaled = load(grad + at + c, width - c) * load(weight + c, width - c);
                store(grad_x + at + c, (scaled - load(x + at + c, width - c) * inverse * slope) * inverse, width - c);
            }
        }
    }
}

// Both gates are `x sigmoid(a x + b x^3)`. With `grad`, `result` is the gradient of the gates and values.
template <class T> static void gated(const T* x, const T* grad, long units, long is_gelu, T* result) {
    const float a = is_gelu ? 1.59576912f : 1, b = is_gelu ? a * 0.044715f : 0;
    IN_PARALLEL EACH_VECTOR(i, units) {
        const Pairs pairs = load_pairs(x + 2 * i, units - i);
        const Floats gate = pairs.even, value = pairs.odd, open = 1 / (1 + exponential(-gate * (a + b * gate * gate)));
        if (grad) {
            const Floats given = load(grad + i, units - i), slope = open + gate * open * (1 - open) * (a + 3 * b * gate * gate);
            store_pairs(result + 2 * i, {given * value * slope, given * gate * open}, units - i);
        } else {
            store(result + i, gate * open * value, units - i);
        }
    }
}

template <class T>
static void rotate(const T* x, long x_token, long x_head, long tokens, long heads, long size, const float* sinusoids,
                   float direction, T* y) {
    IN_PARALLEL for (long token = 0; token < tokens; token++) EACH_VECTOR(i, size / 2) {
        const long left = size / 2 - i;
        const Pairs angles = load_pairs(sinusoids + token * size + 2 * i, left);
        const Floats sin = angles.even * direction, cos = angles.odd;
        for (long head = 0; head < heads; head++) {
            const Pairs in = load_pairs(x + token * x_token + head * x_head + 2 * i, left);
            const Pairs out = {in.even * cos - in.odd * sin, in.even * sin + in.odd * cos};
            store_pairs(y + (token * heads + head) * size + 2 * i, out, left);
        }
    }
}

extern "C" {
EXPORT(masked) EXPORT(layer_norm) EXPORT(layer_norm_backward) EXPORT(rms_norm) EXPORT(rms_norm_backward)
EXPORT(gated) EXPORT(rotate) EXPORT(column_sums)
void* draw_mask_bits = (void*)draw_mask;
}
