// The attention kernels of fused.py. Each has a twin in plain torch, which the tests hold it to.
#include <stdlib.h>

#include "vectors.h"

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

// One query's scores to weights, in a row that is padded to whole vectors. It sees the first `seen` of `count` keys.
// The sum goes key by key, as in `softmax`, so that masked keys between those of a sentence do not change its order.
template <class T> INLINE void masked_softmax(float* scores, const T* mask, long seen, long count, float scale) {
    Floats highest = all(-INF);
    EACH_VECTOR(c, count) {
        Floats scaled = load(scores + c) * scale + load(mask + c, count - c);
        scaled = lane_numbers() < (int)(seen - c) ? scaled : all(-INF);
        store(scores + c, scaled);
        highest = larger(highest, scaled);
    }
    const float peak = max_of(highest);
    EACH_VECTOR(c, count) store(scores + c, exponential(load(scores + c) - peak));
    float total = 0;
    for (long key = 0; key < count; key++) total += scores[key];
    const float inverse = 1 / total;
    EACH_VECTOR(c, count) store(scores + c, load(scores + c) * inverse);
}

// With no gradient: `n` queries in each row, over `m` keys. `strides` has those of the first three axes of q, k, v and
// the mask. The output is [rows, queries, heads, d_v].
template <class T>
static void attention_in_rows(const T* q, const T* k, const T* v, const T* mask, const int64_t (*strides)[3], long rows,
                              long heads, long n, long m, long d_k, long d_v, long causal, T* output) {
    const long at_once = least(n, 32);  // queries, so that a long row's scores need little memory
    const long side = whole_vectors(at_once > m ? at_once : m), tall = side * whole_vectors(d_k > d_v ? d_k : d_v);
    const float scale = 1 / __builtin_sqrtf(d_k);
#pragma omp parallel
    {
        float* room = (float*)calloc(4 * tall + at_once * whole_vectors(m), sizeof(float));
#pragma omp for schedule(guided) nowait
        for (long task = 0; task < rows * heads; task++) {
            const auto start = [&](int tensor, long of) { return of / heads * strides[tensor][0] + of % heads * strides[tensor][1]; };
            Tile keys{room + tall, m, d_k}, values{room + 2 * tall, m, d_v}, flipped{room + 3 * tall, d_k, m};
            // A step reads the whole cache from memory, so each task fetches the next one's part as it goes.
            keys.read(k + start(1, task), strides[1][2], k + start(1, task + 1));
            flipped.transpose(keys);
            values.read(v + start(2, task), strides[2][2], v + start(2, task + 1));
            for (long first = 0; first < n; first += at_once) {
                const long count = least(at_once, n - first);
                Tile queries{room, count, d_k}, weights{room + 4 * tall, count, m};
                queries.read(q + start(0, task) + first * strides[0][2], strides[0][2]);
                multiply(queries, false, flipped, weights.values, weights.stride());
                for (long query = first; query < first + count; query++) {
                    const T* own_mask = mask + start(3, task) + query * strides[3][2];
                    masked_softmax(weights.row(query - first), own_mask, causal ? least(query + 1, m) : m, m, scale);
                }
                T* own = output + ((task / heads * n + first) * heads + task % heads) * d_v;
                multiply(weights, false, values, own, heads * d_v);
            }
        }
        free(room);
    }
}

extern "C" {
EXPORT(attention) EXPORT(attention_in_rows)
}
