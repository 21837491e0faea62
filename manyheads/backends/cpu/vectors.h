// Vectors of floats as wide as this CPU's, read from and written to fp32 or bf16. They are GCC's vector types.
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
constexpr long LANES = 16;
#elif defined(__AVX__)
constexpr long LANES = 8;
#else
constexpr long LANES = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef uint16_t bf16;  // the upper half of a float's bits

// library.py finds each kernel's address under its name and type.
#define EXPORT(kernel) void *kernel##_fp32 = (void*)kernel<float>, *kernel##_bf16 = (void*)kernel<bf16>;

#define INLINE static inline __attribute__((always_inline))
#define INF __builtin_inff()

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long whole_vectors(long count) { return (count + LANES - 1) / LANES * LANES; }
INLINE Floats all(float value) { return value - Floats{}; }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

INLINE Ints lane_numbers() {
    static constexpr int32_t counting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Ints numbers;
    memcpy(&numbers, counting, sizeof numbers);
    return numbers;
}

// `count` is how many values are left in the row. Lanes past them read as zero, and are not written.
template <class Vector, class T> INLINE Vector read(const T* from, long count) {
    Vector values;
    if (__builtin_expect(count >= LANES, 1)) {
        memcpy(&values, from, sizeof values);
        return values;
    }
    Vector last{};
    memcpy(&last, from, count * sizeof(T));
    return last;
}

template <class Vector, class T> INLINE void write(T* to, Vector values, long count) {
    if (__builtin_expect(count >= LANES, 1)) {
        memcpy(to, &values, sizeof values);
    } else {
        Vector last = values;
        memcpy(to, &last, count * sizeof(T));
    }
}

INLINE Words rounded(Floats values) {  // to the nearest bf16, and ties to even; a NaN stays one
    Words bits = (Words)values;
    return values == values ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Words{} + 0x7fc0;
}

#if defined(__AVX512BF16__) && defined(__AVX512VL__)
#define IS_WHOLE(count) __builtin_expect((count) >= LANES, 1)  // a branch costs less than making a mask
INLINE __mmask16 first_lanes(long count) { return count > 0 ? (1 << count) - 1 : 0; }

INLINE Floats load(const float* from, long count = LANES) {
    return IS_WHOLE(count) ? _mm512_loadu_ps(from) : _mm512_maskz_loadu_ps(first_lanes(count), from);
}

INLINE void store(float* to, Floats values, long count = LANES) {
    if (IS_WHOLE(count)) _mm512_storeu_ps(to, values);
    else _mm512_mask_storeu_ps(to, first_lanes(count), values);
}

INLINE Words widened(const bf16* from, long count) {
    const __m256i halves = IS_WHOLE(count) ? _mm256_loadu_si256((const __m256i*)from) : _mm256_maskz_loadu_epi16(first_lanes(count), from);
    return (Words)_mm512_cvtepu16_epi32(halves);
}

INLINE Floats load(const bf16* from, long count = LANES) { return (Floats)(widened(from, count) << 16); }

INLINE void store(bf16* to, Floats values, long count = LANES) {
    const __m256i halves = (__m256i)_mm512_cvtneps_pbh(values);
    if (IS_WHOLE(count)) _mm256_storeu_si256((__m256i*)to, halves);
    else _mm256_mask_storeu_epi16(to, first_lanes(count), halves);
}
#else
INLINE Floats load(const float* from, long count = LANES) { return read<Floats>(from, count); }
INLINE void store(float* to, Floats values, long count = LANES) { write(to, values, count); }

INLINE Floats load(const bf16* from, long count = LANES) {
    return (Floats)(__builtin_convertvector(read<Halves>(from, count), Words) << 16);
}

INLINE void store(bf16* to, Floats values, long count = LANES) {
    write(to, __builtin_convertvector(rounded(values), Halves), count);
}
#endif

// Neighbours as two vectors: the even places' and the odd places'. `count` is of pairs.
struct Pairs { Floats even, odd; };

INLINE Pairs load_pairs(const float* from, long count) {
    Pairs pairs{};
    if (count >= LANES)
        for (long i = 0; i < LANES; i++) pairs.even[i] = from[2 * i], pairs.odd[i] = from[2 * i + 1];
    else
        for (long i = 0; i < count; i++) pairs.even[i] = from[2 * i], pairs.odd[i] = from[2 * i + 1];
    return pairs;
}

INLINE void store_pairs(float* to, Pairs pairs, long count) {
    if (count >= LANES)
        for (long i = 0; i < LANES; i++) to[2 * i] = pairs.even[i], to[2 * i + 1] = pairs.odd[i];
    else
        for (long i = 0; i < count; i++) to[2 * i] = pairs.even[i], to[2 * i + 1] = pairs.odd[i];
}

INLINE Pairs load_pairs(const bf16* from, long count) {
    Words both = read<Words>((const uint32_t*)from, count);
    return {(Floats)(both << 16), (Floats)(both & 0xffff0000)};
}

INLINE void store_pairs(bf16* to, Pairs pairs, long count) {
    write((uint32_t*)to, rounded(pairs.even) | rounded(pairs.odd) << 16, count);
}

INLINE float sum_of(Floats values) {
    for (int apart = LANES / 2; apart; apart /= 2) values += __builtin_shuffle(values, lane_numbers() ^ apart);
    return values[0];
}

INLINE float max_of(Floats values) {
    for (int apart = LANES / 2; apart; apart /= 2) values = larger(values, __builtin_shuffle(values, lane_numbers() ^ apart));
    return values[0];
}

// Each round interleaves the first half of the rows with the second.
INLINE void transpose_square(Floats (&rows)[LANES]) {
    const Ints zipped = (lane_numbers() >> 1) + (lane_numbers() & 1) * (int)LANES;
    for (int round = 1; round < LANES; round *= 2) {
        Floats next[LANES];
        for (int r = 0; r < LANES; r++)
            next[r] = __builtin_shuffle(rows[r / 2], rows[r / 2 + LANES / 2], zipped + r % 2 * (int)LANES / 2);
        for (int r = 0; r < LANES; r++) rows[r] = next[r];
    }
}

// e^x as 2^n e^r, with r within ln(2) / 2 of zero and e^r by its series. Its relative error is under 3e-7.
// It is 0 below e^-60, since products of smaller numbers are subnormal, and slow.
INLINE Floats series_of_exponential(Floats r) {
    return 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
}

#if defined(__AVX512F__)
INLINE Floats exponential(Floats x) {
    const Floats bounded = _mm512_min_ps(all(88), x), n = _mm512_roundscale_ps(bounded * 1.44269504f, 0);
    const Floats r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, all(-60), _CMP_NLT_UQ), series_of_exponential(r), n);
}
#else
INLINE Floats exponential(Floats x) {
    const float shift = 12582912;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
    Floats bounded = x > 88 ? all(88) : x;
    Floats shifted = bounded * 1.44269504f + shift, n = shifted - shift;
    Floats r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
    return x < -60 ? Floats{} : series_of_exponential(r) * (Floats)(((Words)shifted + 127) << 23);
}
#endif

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
