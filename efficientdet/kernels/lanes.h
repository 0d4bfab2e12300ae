// Sixteen floats at a time, in GCC's portable vectors. Data is fp32 or bf16 in memory, and always fp32 in registers.
// Threads split work statically and their sums are added in order, so a result depends only on the thread count.
#pragma once
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>
#ifdef __AVX512F__
#include <immintrin.h>
#endif

#define ALWAYS_INLINE __attribute__((always_inline))
#define INLINE inline ALWAYS_INLINE
// Every kernel's first two arguments. `BY_TYPE(f, ...)` then calls f<bf16> or f<float>.
#define KERNEL(name, ...) extern "C" void name(int is_bf16, int threads, __VA_ARGS__)
#define BY_TYPE(f, ...) (is_bf16 ? f<bf16>(threads, __VA_ARGS__) : f<float>(threads, __VA_ARGS__))

using i64 = int64_t;
using bf16 = uint16_t;
constexpr i64 LANES = 16;
typedef float Vec __attribute__((vector_size(64)));
typedef uint32_t Bits __attribute__((vector_size(64)));
typedef uint16_t Halves __attribute__((vector_size(32)));

static INLINE Vec splat(float value) { return Vec{} + value; }
static INLINE i64 blocks_of(i64 count, i64 block = LANES) { return (count + block - 1) / block; }

// The last few values of a row. Masked moves are far slower than plain ones, so only these use them.
#if defined(__AVX512BW__) && defined(__AVX512VL__)
static INLINE Vec read_some(const float* from, i64 n) { return _mm512_maskz_loadu_ps((1u << n) - 1, from); }
static INLINE Halves read_some(const bf16* from, i64 n) { return (Halves)_mm256_maskz_loadu_epi16((1u << n) - 1, from); }
static INLINE void write_some(float* to, i64 n, Vec v) { _mm512_mask_storeu_ps(to, (1u << n) - 1, v); }
static INLINE void write_some(bf16* to, i64 n, Halves v) { _mm256_mask_storeu_epi16(to, (1u << n) - 1, (__m256i)v); }
static INLINE Bits widened(Halves v) { return (Bits)_mm512_cvtepu16_epi32((__m256i)v); }
#else
template <class T, class V = std::conditional_t<sizeof(T) == 4, Vec, Halves>>
static INLINE V read_some(const T* from, i64 n) {
  V v{};
  return std::memcpy(&v, from, n * sizeof(T)), v;
}
template <class T, class V>
static INLINE void write_some(T* to, i64 n, V v) { std::memcpy(to, &v, n * sizeof(T)); }
static INLINE Bits widened(Halves v) { return __builtin_convertvector(v, Bits); }
#endif

static INLINE Halves narrowed(Vec v) {
#ifdef __AVX512BF16__
  return (Halves)_mm512_cvtneps_pbh(v);
#else
  Bits bits = (Bits)v, nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(v == v ? nearest_even : Bits{} + 0x7fc0, Halves);
#endif
}

// `left` is how many values remain: lanes past it load as zero and are not stored.
typedef Vec LooseVec __attribute__((aligned(4)));
typedef Halves LooseHalves __attribute__((aligned(2)));
#define WHOLE(left) __builtin_expect(left >= LANES, 1)
static INLINE Vec load(const float* from, i64 left) { return WHOLE(left) ? *(const LooseVec*)from : read_some(from, left); }
static INLINE Vec load(const bf16* from, i64 left) {
  return (Vec)(widened(WHOLE(left) ? *(const LooseHalves*)from : read_some(from, left)) << 16);
}
static INLINE void store(float* to, i64 left, Vec v) { WHOLE(left) ? (void)(*(LooseVec*)to = v) : write_some(to, left, v); }
static INLINE void store(bf16* to, i64 left, Vec v) {
  WHOLE(left) ? (void)(*(LooseHalves*)to = narrowed(v)) : write_some(to, left, narrowed(v));
}

// For walks across rows, which the processor's own prefetcher does not follow: also ask for what lies `ahead`.
template <class T>
static INLINE Vec load(const T* from, i64 left, i64 ahead) {
  __builtin_prefetch(from + ahead, 0, 2);
  return load(from, left);
}
template <class T>
static INLINE void store(T* to, i64 left, Vec v, i64 ahead) {
  __builtin_prefetch(to + ahead, 1, 2);
  store(to, left, v);
}

static INLINE double total(Vec v) {
  double sum = 0;
  for (int lane = 0; lane < LANES; lane++) sum += v[lane];
  return sum;
}

// The functions below are as exact as T can store: to fp32's last few bits, or to 3e-4 for bf16. NaN stays NaN.
template <class T>
static INLINE Vec exponential(Vec x) {
  // The ends are far enough from fp32's that no later product is denormal.
#ifdef __AVX512F__
  x = _mm512_max_ps(splat(-40.f), _mm512_min_ps(splat(40.f), x));
#else
  x = x > 40.f ? splat(40.f) : x < -40.f ? splat(-40.f) : x;
#endif
  Vec shifted = x * 1.44269504f + 12582912.f;  // adding 1.5 * 2^23 rounds to a whole number n, and e^x = 2^n e^r
  Vec r = x - (shifted - 12582912.f) * 0.693147181f;
  Vec tail = sizeof(T) == 2 ? 0.5041f + r * 0.1676f
                            : 0.5f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))));
  return (1.f + r * (1.f + r * tail)) * (Vec)(((Bits)shifted + 127) << 23);
}

template <class T>
static INLINE Vec reciprocal(Vec x) {
#ifdef __AVX512F__
  if (sizeof(T) == 2) return _mm512_rcp14_ps(x);
#endif
  return 1.f / x;
}

template <class T>
static INLINE Vec sigmoid(Vec x) { return reciprocal<T>(1.f + exponential<T>(-x)); }
template <class T>
static INLINE Vec silu(Vec x) { return x * sigmoid<T>(x); }
template <class T>
static INLINE Vec silu_slope(Vec x) {
  Vec s = sigmoid<T>(x);
  return s * (1.f + x * (1.f - s));
}

// Calls work(thread, begin, end) on an even part of [0, count). Small jobs are not worth waking threads for.
template <class Work>
static INLINE void share_out(int threads, i64 count, i64 values, Work work) {
#pragma omp parallel num_threads(threads) if (values > 16384)
  {
    i64 thread = omp_get_thread_num(), team = omp_get_num_threads();
    work(thread, count * thread / team, count * (thread + 1) / team);
  }
}
