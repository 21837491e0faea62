// The kernels of fused.py that work on logits. Each has a twin in plain torch, which the tests hold it to.
#include "vectors.h"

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

extern "C" {
EXPORT(log_sum_exp) EXPORT(softmax_gradient) EXPORT(pair_divergence) EXPORT(top_k) EXPORT(log_softmax)
}
