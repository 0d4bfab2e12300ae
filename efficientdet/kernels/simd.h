// Vectors of the processor's own width, in GCC's portable vector types. Data is fp32 or bf16 in memory, and always fp32
// in registers. Threads split work statically and their sums are added in order, so a result depends only on the thread
// count and the instruction set.
#pragma once
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define ALWAYS_INLINE __attribute__((always_inline))
#define INLINE inline ALWAYS_INLINE
// An array of vectors stays in registers only if every loop over it is unrolled.
#define UNROLL _Pragma("GCC unroll 32")
#define NO_UNROLL _Pragma("GCC unroll 1")
// Every kernel's first two arguments. `BY_TYPE(f, ...)` then calls f<bf16> or f<float>.
#define KERNEL(name, ...) extern "C" void name(int is_bf16, int threads, __VA_ARGS__)
#define BY_TYPE(f, ...) (is_bf16 ? f<bf16>(threads, __VA_ARGS__) : f<float>(threads, __VA_ARGS__))

// The compiler splits a vector that is wider than a register by way of the stack, and compares it lane by lane.
#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512VL__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

using i64 = int64_t;
using bf16 = uint16_t;
constexpr i64 LANES = VECTOR_BYTES / 4;
constexpr i64 CACHE_LINE = 64;
typedef float Vec __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t Ints __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t Bits __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t Halves __attribute__((vector_size(VECTOR_BYTES / 2)));
typedef Vec UnalignedVec __attribute__((aligned(4)));
typedef Halves UnalignedHalves __attribute__((aligned(2)));

static INLINE Vec splat(float value) { return value - Vec{}; }  // unlike adding zero, this compiles to nothing
static INLINE i64 ceil_div(i64 count, i64 size) { return (count + size - 1) / size; }

template <int VALUE>
using Constant = std::integral_constant<int, VALUE>;

// Hides a value's origin from the optimizer, which would otherwise precompute every address of an unrolled loop, and
// then run out of registers to keep them in.
template <class T>
static INLINE T opaque(T value) {
  if (!__builtin_constant_p(value)) asm("" : "+r"(value));
  return value;
}

// Stops the compiler from loading a vector again for each instruction that uses it.
static INLINE Vec in_register(Vec v) {
#ifdef __AVX2__
  asm("" : "+v"(v));
#endif
  return v;
}

// All bits are set in the first `count` lanes.
static INLINE Ints first_lanes(i64 count) {
  Ints index{};
  UNROLL for (int lane = 0; lane < LANES; lane++) index[lane] = lane;
  return index < (int32_t)std::clamp<i64>(count, 0, LANES);
}
static INLINE Vec keep_first(Vec v, i64 count) { return count >= LANES ? v : (Vec)((Ints)v & first_lanes(count)); }

// Partial vectors, of 0 to LANES - 1 values. Masked moves are far slower than plain ones, so only tails use them.
#if VECTOR_BYTES == 64
static INLINE Vec load_partial(const float* from, i64 n) { return _mm512_maskz_loadu_ps((1u << n) - 1, from); }
static INLINE Halves load_partial(const bf16* from, i64 n) {
  return (Halves)_mm256_maskz_loadu_epi16((1u << n) - 1, from);
}
static INLINE void store_partial(float* to, i64 n, Vec v) { _mm512_mask_storeu_ps(to, (1u << n) - 1, v); }
static INLINE void store_partial(bf16* to, i64 n, Halves v) { _mm256_mask_storeu_epi16(to, (1u << n) - 1, (__m256i)v); }
#else
template <class T, class V = std::conditional_t<sizeof(T) == 4, Vec, Halves>>
static __attribute__((noinline)) V load_partial(const T* from, i64 n) {
  V v{};
  for (int lane = 0; lane < n; lane++) v[lane] = from[lane];
  return v;
}
template <class T, class V>
static __attribute__((noinline)) void store_partial(T* to, i64 n, V v) {
  for (int lane = 0; lane < n; lane++) to[lane] = v[lane];
}
#if VECTOR_BYTES == 32
// A call would make the loop around it spill all of its vector registers.
static INLINE Vec load_partial(const float* from, i64 n) { return _mm256_maskload_ps(from, (__m256i)first_lanes(n)); }
static INLINE void store_partial(float* to, i64 n, Vec v) { _mm256_maskstore_ps(to, (__m256i)first_lanes(n), v); }
#endif
#endif

static INLINE Vec from_bf16(Halves v) {
#if VECTOR_BYTES == 64
  return (Vec)((Bits)_mm512_cvtepu16_epi32((__m256i)v) << 16);
#elif VECTOR_BYTES == 32
  return (Vec)((Bits)_mm256_cvtepu16_epi32((__m128i)v) << 16);
#else
  return (Vec)(__builtin_convertvector(v, Bits) << 16);
#endif
}

static INLINE Halves to_bf16(Vec v) {
#if VECTOR_BYTES == 64 && defined(__AVX512BF16__)
  return (Halves)_mm512_cvtneps_pbh(v);
#else
  Bits bits = (Bits)v, nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(v == v ? nearest_even : Bits{} + 0x7fc0, Halves);
#endif
}

// `count` is how many values remain: lanes past it load as zero and are not stored.
#define IS_FULL(count) __builtin_expect(count >= LANES, 1)
static INLINE Vec load(const float* from, i64 count = LANES) {
  if (IS_FULL(count)) return *(const UnalignedVec*)from;
  return load_partial(from, std::max<i64>(count, 0));
}
static INLINE Vec load(const bf16* from, i64 count = LANES) {
  if (IS_FULL(count)) return from_bf16(*(const UnalignedHalves*)from);
  return from_bf16(load_partial(from, std::max<i64>(count, 0)));
}
static INLINE void store(float* to, Vec v, i64 count = LANES) {
  if (IS_FULL(count)) *(UnalignedVec*)to = v;
  else store_partial(to, std::max<i64>(count, 0), v);
}
static INLINE void store(bf16* to, Vec v, i64 count = LANES) {
  if (IS_FULL(count)) *(UnalignedHalves*)to = to_bf16(v);
  else store_partial(to, std::max<i64>(count, 0), to_bf16(v));
}

// Non-temporal stores bypass the cache, so the old contents are not read first. `to` must be aligned to a vector.
#if VECTOR_BYTES == 64
static INLINE void stream(float* to, Vec v) { _mm512_stream_ps(to, v); }
static INLINE void stream(bf16* to, Vec v) { _mm256_stream_si256((__m256i*)to, (__m256i)to_bf16(v)); }
static INLINE void finish_streaming() { _mm_sfence(); }
#elif VECTOR_BYTES == 32
static INLINE void stream(float* to, Vec v) { _mm256_stream_ps(to, v); }
static INLINE void stream(bf16* to, Vec v) { _mm_stream_si128((__m128i*)to, (__m128i)to_bf16(v)); }
static INLINE void finish_streaming() { _mm_sfence(); }
#else
template <class T>
static INLINE void stream(T* to, Vec v) { store(to, v); }
static INLINE void finish_streaming() {}
#endif

// An output of this size is no longer in the cache when the next layer reads it.
constexpr i64 STREAMING_BYTES = 16 << 20;
template <class T>
static INLINE bool should_stream(const T* output, i64 count) {
  return count * (i64)sizeof(T) >= STREAMING_BYTES && (uintptr_t)output % CACHE_LINE == 0;
}

// The hardware prefetcher stops at each page, and does not follow a walk across rows. An invalid address is harmless.
template <i64 COUNT, class T>
static INLINE void prefetch(const T* from) {
  UNROLL for (i64 byte = 0; byte < COUNT * (i64)sizeof(T); byte += CACHE_LINE)
    __builtin_prefetch((const char*)from + byte, 0, 2);
}

// N vectors whose arithmetic is interleaved. A sigmoid is one long chain of dependent instructions, and the processor
// does not look far enough ahead to overlap enough of them by itself.
template <int N>
struct Pack {
  Vec v[N];

  Pack() = default;
  // The default copy is a memcpy, which can force a pack out of registers.
  INLINE Pack(const Pack& other) { *this = other; }
  INLINE void operator=(const Pack& other) { UNROLL for (int i = 0; i < N; i++) v[i] = other.v[i]; }

  // The pack of f(0), f(1), ...
  template <class F>
  static INLINE Pack of(F f) {
    Pack result;
    UNROLL for (int i = 0; i < N; i++) result.v[i] = f(i);
    return result;
  }
  INLINE Vec& operator[](int i) { return v[i]; }
  INLINE Vec operator[](int i) const { return v[i]; }
};

#define PACK_OF(expression) Pack<N>::of([&](int i) ALWAYS_INLINE -> Vec { return expression; })
#define PACK_OPERATOR(op)                                                                                 \
  template <int N>                                                                                        \
  static INLINE Pack<N> operator op(const Pack<N>& a, const Pack<N>& b) { return PACK_OF(a[i] op b[i]); } \
  template <int N>                                                                                        \
  static INLINE Pack<N> operator op(const Pack<N>& a, float b) { return PACK_OF(a[i] op b); }             \
  template <int N>                                                                                        \
  static INLINE Pack<N> operator op(float a, const Pack<N>& b) { return PACK_OF(a op b[i]); }
PACK_OPERATOR(+)
PACK_OPERATOR(-)
PACK_OPERATOR(*)

template <int N, class T>
static INLINE Pack<N> load_pack(const T* from, i64 count = N * LANES) {
  return PACK_OF(load(from + i * LANES, count - i * LANES));
}
template <int N, class T>
static INLINE void store_pack(T* to, const Pack<N>& x, i64 count = N * LANES, bool streaming = false) {
  if (streaming && count >= N * LANES) {
    UNROLL for (int i = 0; i < N; i++) stream(to + i * LANES, x[i]);
  } else {
    UNROLL for (int i = 0; i < N; i++) store(to + i * LANES, x[i], count - i * LANES);
  }
}

static INLINE double horizontal_sum(Vec v) {
  double sum = 0;
  for (int lane = 0; lane < LANES; lane++) sum += v[lane];
  return sum;
}

// The functions below are as exact as T can store: to fp32's last few bits, or to 3e-4 for bf16. NaN stays NaN.
static INLINE Vec clamp(Vec x, float low, float high) {
#if VECTOR_BYTES == 64
  return _mm512_max_ps(splat(low), _mm512_min_ps(splat(high), x));
#elif VECTOR_BYTES == 32
  return _mm256_max_ps(splat(low), _mm256_min_ps(splat(high), x));
#else
  return x > high ? splat(high) : x < low ? splat(low) : x;
#endif
}
static INLINE Vec clamp(Vec x, float limit) { return clamp(x, -limit, limit); }

// e^-x = 2^n e^-r, where n is a whole number and |r| <= log(2) / 2.
template <class T, int N>
static INLINE Pack<N> exp_negative(const Pack<N>& unclamped) {
  constexpr float ROUNDER = 12582912.f + 127;  // adding 1.5 * 2^23 rounds, and 127 is the exponent's bias
  const auto x = PACK_OF(clamp(unclamped[i], 40.f));  // far enough from fp32's limits that no later product is denormal
  const auto rounded = x * -1.44269504f + ROUNDER;
  const auto r = (rounded - ROUNDER) * 0.693147181f + x;
  // Minimax polynomials, one step of Horner's rule at a time.
  Pack<N> series;
  if constexpr (sizeof(T) == 2) {
    series = r * -0.1676f + 0.5041f;
    series = series * r - 1.f;
  } else {
    series = r * -0.00829030667f + 0.0418979749f;
    series = series * r - 0.166676372f;
    series = series * r + 0.499991506f;
    series = series * r - 0.999999702f;
  }
  series = series * r + 1.f;
  return series * PACK_OF((Vec)((Bits)rounded[i] << 23));
}

template <class T, int N>
static INLINE Pack<N> reciprocal(const Pack<N>& x) {
#if VECTOR_BYTES == 64
  if (sizeof(T) == 2) return PACK_OF(_mm512_rcp14_ps(x[i]));
#endif
  return PACK_OF(1.f / x[i]);
}

template <class T, int N>
static INLINE Pack<N> sigmoid(const Pack<N>& x) { return reciprocal<T>(exp_negative<T>(x) + 1.f); }
template <class T, int N>
static INLINE Pack<N> silu(const Pack<N>& x) { return x * sigmoid<T>(x); }
template <class T, int N>
static INLINE Pack<N> silu_derivative(const Pack<N>& x) {
  const auto s = sigmoid<T>(x);
  return s * (x * (1.f - s) + 1.f);
}

// Calls work(thread, begin, end) on an even part of [0, count). A job on few `values` is not worth waking threads for.
template <class Work>
static inline void parallel_for(int threads, i64 count, i64 values, Work work) {
#pragma omp parallel num_threads(threads) if (values > 16384)
  {
    const i64 thread = omp_get_thread_num(), team = omp_get_num_threads();
    const Work local = work;  // stores cannot alias a local copy, so what it captured stays in registers
    local(thread, count * thread / team, count * (thread + 1) / team);
    finish_streaming();
  }
}

// Adds every thread's part of `parts` to the first, in order.
template <class V>
static inline void reduce_threads(std::vector<V>& parts, i64 threads) {
  const i64 size = parts.size() / threads;
  for (int thread = 1; thread < threads; thread++)
    for (i64 i = 0; i < size; i++) parts[i] += parts[thread * size + i];
}
