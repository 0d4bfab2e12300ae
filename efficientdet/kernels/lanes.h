// Sixteen floats at a time, in GCC's portable vectors. Data is fp32 or bf16 in memory, and always fp32 in registers.
// Threads split work statically and their sums are added in order, so a result depends only on the thread count.
#pragma once
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>
#ifdef __AVX512F__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
// Every kernel's first two arguments. `BY_TYPE(f, ...)` then calls f<bf16> or f<float>.
#define KERNEL(name, ...) extern "C" void name(int is_bf16, int threads, __VA_ARGS__)
#define BY_TYPE(f, ...) (is_bf16 ? f<bf16>(threads, __VA_ARGS__) : f<float>(threads, __VA_ARGS__))

using i64 = int64_t;
using bf16 = uint16_t;
constexpr i64 LANES = 16;
typedef float Vec __attribute__((vector_size(64)));
typedef int32_t Ints __attribute__((vector_size(64)));
typedef uint32_t Bits __attribute__((vector_size(64)));
typedef uint16_t Halves __attribute__((vector_size(32)));

static INLINE Vec splat(float value) { return Vec{} + value; }
static INLINE i64 blocks_of(i64 count, i64 block = LANES) { return (count + block - 1) / block; }

// `left` is how many values remain: lanes past it load as zero and are not stored.
#if defined(__AVX512BW__) && defined(__AVX512VL__)
static INLINE __mmask16 first(i64 left) { return left >= LANES ? 0xffff : (1u << left) - 1; }
static INLINE Vec load(const float* from, i64 left) { return _mm512_maskz_loadu_ps(first(left), from); }
static INLINE void store(float* to, i64 left, Vec v) { _mm512_mask_storeu_ps(to, first(left), v); }
static INLINE Bits load_halves(const bf16* from, i64 left) {
  return (Bits)_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(first(left), from));
}
static INLINE void store_halves(bf16* to, i64 left, Bits v) {
  _mm256_mask_storeu_epi16(to, first(left), _mm512_cvtepi32_epi16((__m512i)v));
}
#else
template <class V, class T>
static INLINE V read(const T* from, i64 left) {
  V whole, part{};
  if (left >= LANES) return std::memcpy(&whole, from, sizeof whole), whole;
  return std::memcpy(&part, from, left * sizeof(T)), part;
}
template <class V, class T>
static INLINE void write(T* to, i64 left, V v) {
  if (left >= LANES) return (void)std::memcpy(to, &v, sizeof v);
  V part = v;
  std::memcpy(to, &part, left * sizeof(T));
}
static INLINE Vec load(const float* from, i64 left) { return read<Vec>(from, left); }
static INLINE void store(float* to, i64 left, Vec v) { write(to, left, v); }
static INLINE Bits load_halves(const bf16* from, i64 left) {
  return __builtin_convertvector(read<Halves>(from, left), Bits);
}
static INLINE void store_halves(bf16* to, i64 left, Bits v) { write(to, left, __builtin_convertvector(v, Halves)); }
#endif

static INLINE Vec load(const bf16* from, i64 left) { return (Vec)(load_halves(from, left) << 16); }
static INLINE void store(bf16* to, i64 left, Vec v) {
#if defined(__AVX512BF16__) && defined(__AVX512BW__) && defined(__AVX512VL__)
  _mm256_mask_storeu_epi16(to, first(left), (__m256i)_mm512_cvtneps_pbh(v));
#else
  Bits bits = (Bits)v, nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  store_halves(to, left, v == v ? nearest_even : Bits{} + 0x7fc0);
#endif
}

static INLINE double total(Vec v) {
  double sum = 0;
  for (int lane = 0; lane < LANES; lane++) sum += v[lane];
  return sum;
}

// e^x as 2^n times a polynomial, to a few units in the last place. NaN stays NaN.
static INLINE Vec exponential(Vec x) {
  x = x > 40.f ? splat(40.f) : x;  // the ends are far enough from fp32's that no later product is denormal
  x = x < -40.f ? splat(-40.f) : x;
  Vec shifted = x * 1.44269504f + 12582912.f;  // adding 1.5 * 2^23 rounds to a whole number
  Vec r = x - (shifted - 12582912.f) * 0.693147181f;
  Vec series = 1.f + r * (1.f + r * (0.5f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
  return series * (Vec)(((Bits)shifted + 127) << 23);
}

static INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exponential(-x)); }
static INLINE Vec silu(Vec x) { return x * sigmoid(x); }
static INLINE Vec silu_slope(Vec x) {
  Vec s = sigmoid(x);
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
