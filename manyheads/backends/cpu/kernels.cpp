// The kernels of fused.py. Each has a twin in plain torch in ../generic.py, which the tests hold it to.
#include <stdlib.h>

#include "vectors.h"

#define EACH_VECTOR(i, count) for (long i = 0; i < (count); i += LANES)
#define IN_PARALLEL _Pragma("omp parallel for schedule(guided)")

// The logarithm of a row's sum of exponentials is its peak plus the rest.
struct Normaliser { float peak, rest; };

template <class T> INLINE Normaliser normaliser_of(const T* row, long count) {
    const auto value = [&](long c) {
        const Floats values = load(row + c, count - c);
        return count - c >= LANES ? values : lane_numbers() < (int)(count - c) ? values : all(-INF);
    };
    Floats highest = all(-INF), totals{};
    EACH_VECTOR(c, count) highest = larger(highest, value(c));
    const float peak = max_of(highest);
    EACH_VECTOR(c, count) totals += exponential(value(c) - peak);
    return {peak, __builtin_logf(sum_of(totals))};
}

// Attention

// One head of one sentence as floats, with each row padded with zeros to whole vectors.
struct Tile {
    float* values;
    long rows, columns;
    long stride() const { return whole_vectors(columns); }
    float* row(long number) const { return values + number * stride(); }

    // `coming` is laid out alike, and is fetched into the cache.
    template <class T> void read(const T* from, long from_stride, const T* coming = nullptr) const {
        const Tile own = *this;  // a store could alias a member, which would then be read again
        for (long r = 0; r < own.rows; r++) EACH_VECTOR(c, own.columns) {
            if (coming) __builtin_prefetch(coming + r * from_stride + c, 0, 2);
            store(own.row(r) + c, load(from + r * from_stride + c, own.columns - c));
        }
    }

    void transpose(const Tile& other) {
        const long width = stride(), other_width = other.stride();
        EACH_VECTOR(r, rows) EACH_VECTOR(c, columns) {
            Floats square[LANES];
            for (long i = 0; i < LANES; i++) square[i] = c + i < columns ? load(other.values + (c + i) * other_width + r) : Floats{};
            transpose_square(square);
            for (long i = 0; i < LANES; i++) store(values + (r + i) * width + c, square[i]);
        }
    }
};

template <int ROWS, int VECTORS, class T>
INLINE void multiply_block(const float* a, long a_row, long a_column, const Tile b, long first, T* to, long to_stride) {
    Floats sums[ROWS][VECTORS] = {};
    const float* factors = b.values + first;
    for (long k = 0, width = b.stride(); k < b.rows; k++, factors += width, a += a_column)
        for (int r = 0; r < ROWS; r++)
            for (int v = 0; v < VECTORS; v++) sums[r][v] += a[r * a_row] * load(factors + v * LANES);
    for (int r = 0; r < ROWS; r++)
        for (int v = 0; v < VECTORS; v++)
            store(to + r * to_stride + first + v * LANES, sums[r][v], b.columns - first - v * LANES);
}

template <int ROWS, class T>
INLINE void multiply_rows(const float* a, long a_row, long a_column, const Tile b, T* to, long to_stride) {
    long first = 0;
    for (; first + LANES < b.columns; first += 2 * LANES) multiply_block<ROWS, 2>(a, a_row, a_column, b, first, to, to_stride);
    if (first < b.columns) multiply_block<ROWS, 1>(a, a_row, a_column, b, first, to, to_stride);
}

// `a @ b`, or `a.T @ b`.
template <class T> static void multiply(const Tile a, bool transposed, const Tile b, T* to, long to_stride) {
    const long rows = transposed ? a.columns : a.rows, down = transposed ? 1 : a.stride(), on = transposed ? a.stride() : 1;
    long r = 0;
    for (; r + 4 <= rows; r += 4) multiply_rows<4>(a.values + r * down, down, on, b, to + r * to_stride, to_stride);
    for (; r + 2 <= rows; r += 2) multiply_rows<2>(a.values + r * down, down, on, b, to + r * to_stride, to_stride);
    for (; r < rows; r++) multiply_rows<1>(a.values + r * down, down, on, b, to + r * to_stride, to_stride);
}

// Scores to weights, both [keys, queries], so that each lane has a query. It sees `back` keys behind it and `ahead` in
// front; -1 is all.
static void softmax(const Tile& scores, float scale, long back, long ahead) {
    const long width = scores.stride(), keys = scores.rows;
    const int all_back = back < 0 ? width : back, all_ahead = ahead < 0 ? keys : ahead;
    EACH_VECTOR(c, scores.columns) {
        float* column = scores.values + c;
        Floats peaks = all(-INF), totals{};
        for (int key = 0; key < keys; key++) {
            const Words from_furthest = (Words)(key + all_back - (int)c - lane_numbers());
            Floats seen = from_furthest <= (uint32_t)(all_back + all_ahead) ? load(column + key * width) * scale : all(-INF);
            store(column + key * width, seen);
            peaks = larger(peaks, seen);
        }
        for (long key = 0; key < keys; key++) {
            Floats weights = exponential(load(column + key * width) - peaks);
            store(column + key * width, weights);
            totals += weights;
        }
        const Floats inverse = 1 / totals;
        for (long key = 0; key < keys; key++) store(column + key * width, load(column + key * width) * inverse);
    }
}

static void softmax_backward(const Tile& weights, const Tile& grads, float scale) {
    const long width = weights.stride(), end = weights.rows * width;
    EACH_VECTOR(c, weights.columns) {
        const float* weight = weights.values + c;
        float* grad = grads.values + c;
        Floats mean{};
        for (long at = 0; at < end; at += width) mean += load(weight + at) * load(grad + at);
        for (long at = 0; at < end; at += width) store(grad + at, load(weight + at) * (load(grad + at) - mean) * scale);
    }
}

// The forward pass writes `output`. The backward pass, which has `grad_q`, reads the output's gradient there.
template <class T>
static void attention(const T* q, long q_token, long q_head, const T* k, long k_token, long k_head, const T* v,
                      long v_token, long v_head, long sentences, long heads, long d_k, long d_v, const int* q_starts,
                      const int* k_starts, long longest_q, long longest_k, long back, long ahead, T* output, T* grad_q,
                      T* grad_k, T* grad_v) {
    const long side = whole_vectors(longest_q > longest_k ? longest_q : longest_k);
    const long tall = side * whole_vectors(d_k > d_v ? d_k : d_v), square = side * side;
    const float scale = 1 / __builtin_sqrtf(d_k);
#pragma omp parallel
    {
        float* room = (float*)calloc(5 * tall + 2 * square, sizeof(float));
#pragma omp for schedule(dynamic, heads) nowait
        for (long task = 0; task < sentences * heads; task++) {
            const long head = task % heads, q_at = q_starts[task / heads], k_at = k_starts[task / heads];
            const long n = q_starts[task / heads + 1] - q_at, m = k_starts[task / heads + 1] - k_at;
            Tile queries{room, n, d_k}, keys{room + tall, m, d_k}, values{room + 2 * tall, m, d_v};
            Tile flipped{room + 3 * tall, d_k, n}, weights{room + 5 * tall, m, n};
            queries.read(q + q_at * q_token + head * q_head, q_token);
            keys.read(k + k_at * k_token + head * k_head, k_token);
            values.read(v + k_at * v_token + head * v_head, v_token);
            flipped.transpose(queries);
            multiply(keys, false, flipped, weights.values, weights.stride());
            softmax(weights, scale, back, ahead);
            T* own = output + (q_at * heads + head) * d_v;
            if (!grad_q) {
                multiply(weights, true, values, own, heads * d_v);
                continue;
            }
            Tile grad{room + 4 * tall, n, d_v}, grad_scores{room + 5 * tall + square, m, n};
            grad.read(own, heads * d_v);
            flipped.rows = d_v;
            flipped.transpose(grad);
            multiply(values, false, flipped, grad_scores.values, grad_scores.stride());
            softmax_backward(weights, grad_scores, scale);
            multiply(grad_scores, true, keys, grad_q + (q_at * heads + head) * d_k, heads * d_k);
            multiply(grad_scores, false, queries, grad_k + (k_at * heads + head) * d_k, heads * d_k);
            multiply(weights, false, grad, grad_v + (k_at * heads + head) * d_v, heads * d_v);
        }
        free(room);
    }
}

// One query's scores to weights, in a row that is padded to whole vectors.
template <class T> INLINE void masked_softmax(float* scores, const T* mask, long count, float scale) {
    EACH_VECTOR(c, count) store(scores + c, load(scores + c) * scale + load(mask + c, count - c));
    const Normaliser normaliser = normaliser_of(scores, count);
    EACH_VECTOR(c, count) store(scores + c, exponential(load(scores + c) - normaliser.peak - normaliser.rest));
}

// For decoding: a few queries in each row, over keys of one count. `strides` has those of the first three axes of
// q, k, v and the mask. The output is [rows, queries, heads, d_v].
template <class T>
static void attention_in_rows(const T* q, const T* k, const T* v, const T* mask, const int64_t (*strides)[3], long rows,
                              long heads, long n, long m, long d_k, long d_v, T* output) {
    const long side = whole_vectors(n > m ? n : m), tall = side * whole_vectors(d_k > d_v ? d_k : d_v);
    const float scale = 1 / __builtin_sqrtf(d_k);
#pragma omp parallel
    {
        float* room = (float*)calloc(4 * tall + n * whole_vectors(m), sizeof(float));
#pragma omp for schedule(guided) nowait
        for (long task = 0; task < rows * heads; task++) {
            const auto start = [&](int tensor, long of) { return of / heads * strides[tensor][0] + of % heads * strides[tensor][1]; };
            Tile queries{room, n, d_k}, keys{room + tall, m, d_k}, values{room + 2 * tall, m, d_v};
            Tile flipped{room + 3 * tall, d_k, m}, weights{room + 4 * tall, n, m};
            // A step reads the whole cache from memory, so each task fetches the next one's part as it goes.
            queries.read(q + start(0, task), strides[0][2]);
            keys.read(k + start(1, task), strides[1][2], k + start(1, task + 1));
            flipped.transpose(keys);
            multiply(queries, false, flipped, weights.values, weights.stride());
            values.read(v + start(2, task), strides[2][2], v + start(2, task + 1));
            for (long query = 0; query < n; query++)
                masked_softmax(weights.row(query), mask + start(3, task) + query * strides[3][2], m, scale);
            multiply(weights, false, values, output + (task / heads * n * heads + task % heads) * d_v, heads * d_v);
        }
        free(room);
    }
}

// Decoding

// The k largest of each row's first `classes` values, largest first, and their columns. A NaN is the smallest.
template <class T> static void top_k(const T* x, long stride, long rows, long classes, long k, T* values, int64_t* columns) {
    constexpr long RUN = 8 * LANES;  // values that are passed over together, if none is large enough
    IN_PARALLEL for (long r = 0; r < rows; r++) {
        const T* row = x + r * stride;
        int64_t* best = columns + r * k;
        const auto value = [&](long c) { return larger(load(row + c, 1), all(-INF))[0]; };
        long found = 0;
        float to_beat = -INF;
        for (long first = 0; first < classes; first += RUN) {
            if (found == k && first + RUN <= classes) {
                Floats highest = all(-INF);
                EACH_VECTOR(c, RUN) highest = larger(load(row + first + c), highest);
                if (max_of(highest) <= to_beat) continue;
            }
            for (long start = first; start < least(first + RUN, classes); start += LANES) {
                const Floats some = larger(load(row + start, classes - start), all(-INF));
                if (found == k && max_of(some) <= to_beat) continue;
                for (long i = 0; i < least(LANES, classes - start); i++) {
                    if (found == k && some[i] <= to_beat) continue;
                    long place = found < k ? found++ : k - 1;
                    for (; place && value(best[place - 1]) < some[i]; place--) best[place] = best[place - 1];
                    best[place] = start + i;
                    to_beat = value(best[found - 1]);
                }
            }
        }
        for (long place = 0; place < k; place++) values[r * k + place] = row[best[place]];
    }
}

// Over each row's first `classes` logits, of which those in `k` columns are replaced by more exact values.
template <class T>
static void log_softmax(const T* logits, long stride, long rows, long classes, long k, const int64_t* columns,
                        const float* exact, float* output) {
    IN_PARALLEL for (long r = 0; r < rows; r++) {
        float* row = output + r * classes;
        EACH_VECTOR(c, classes) store(row + c, load(logits + r * stride + c, classes - c), classes - c);
        for (long place = r * k; place < (r + 1) * k; place++) row[columns[place]] = exact[place];
        const Normaliser normaliser = normaliser_of(row, classes);
        EACH_VECTOR(c, classes) store(row + c, load(row + c, classes - c) - normaliser.peak - normaliser.rest, classes - c);
    }
}

// The loss

template <class T>
static void log_sum_exp(const T* logits, long rows, long width, long classes, float* normalisers, float* peaks) {
    IN_PARALLEL for (long r = 0; r < rows; r++) {
        const Normaliser normaliser = normaliser_of(logits + r * width, classes);
        peaks[r] = normaliser.peak, normalisers[r] = normaliser.peak + normaliser.rest;
    }
}

template <class T>
static void softmax_gradient(T* logits, long rows, long width, long classes, const float* normalisers,
                             const float* scales, const int64_t* labels, float pull) {
    IN_PARALLEL for (long r = 0; r < rows; r++) {
        T* row = logits + r * width;
        const float normaliser = normalisers[r], scale = scales[r];
        const int label = labels[r];
        EACH_VECTOR(c, classes) {
            Floats grad = exponential(load(row + c, classes - c) - normaliser) * scale;
            store(row + c, lane_numbers() == label - (int)c ? grad - pull : grad, classes - c);
        }
        memset(row + classes, 0, (width - classes) * sizeof(T));
    }
}

// Each even row and the one after it are a pair. Without `grad`, this writes each row's part of its divergence from the
// other. With it, it reads the whole divergences, and writes the gradient of their sum, [rows, classes].
template <class T>
static void pair_divergence(const T* logits, long stride, long rows, long classes, const float* normalisers,
                            float* divergences, T* grad) {
    IN_PARALLEL for (long r = 0; r < rows; r += 2) {
        const T *first = logits + r * stride, *second = first + stride;
        const float of_p = normalisers[r], of_q = normalisers[r + 1];
        const float p_rest = grad ? 1 - divergences[r] : 0, q_rest = grad ? 1 - divergences[r + 1] : 0;
        Floats p_sums{}, q_sums{};
        EACH_VECTOR(c, classes) {
            const long left = classes - c;
            const Floats log_p = load(first + c, left) - of_p, log_q = load(second + c, left) - of_q;
            const Floats p = exponential(log_p), q = exponential(log_q), apart = log_p - log_q;
            if (grad) {
                store(grad + r * classes + c, p * (apart + p_rest) - q, left);
                store(grad + (r + 1) * classes + c, q * (q_rest - apart) - p, left);
            } else {
                const Ints is_class = lane_numbers() < (int)left;
                p_sums += is_class ? p * apart : Floats{};
                q_sums -= is_class ? q * apart : Floats{};
            }
        }
        if (!grad) divergences[r] = sum_of(p_sums), divergences[r + 1] = sum_of(q_sums);
    }
}

// The rest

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
EXPORT(attention) EXPORT(attention_in_rows) EXPORT(log_sum_exp) EXPORT(softmax_gradient) EXPORT(masked)
EXPORT(layer_norm) EXPORT(layer_norm_backward) EXPORT(gated) EXPORT(rotate) EXPORT(column_sums)
EXPORT(pair_divergence) EXPORT(top_k) EXPORT(log_softmax)
void* draw_mask_bits = (void*)draw_mask;
}
