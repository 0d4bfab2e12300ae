// Focal loss of logits that are all background, p^gamma * softplus(x), for gamma 2 or 1.5.
#include "simd.h"

namespace {
constexpr int N = 2;
constexpr i64 STEP = N * LANES;
constexpr i64 CHUNK = 256 * STEP;  // few enough to be summed in fp32

INLINE Vec square_root(Vec x) {
#if VECTOR_BYTES == 64
  return _mm512_sqrt_ps(x);
#elif VECTOR_BYTES == 32
  return _mm256_sqrt_ps(x);
#else
  for (int lane = 0; lane < LANES; lane++) x[lane] = std::sqrt(x[lane]);
  return x;
#endif
}

template <class T>
struct Background {
  Pack<N> p, softplus, modulator;  // the last is p^gamma

  INLINE Background(const Pack<N>& x, bool squared) {
    const auto e = exp_negative<T>(PACK_OF(x[i] > 0.f ? x[i] : -x[i]));
    const auto sigmoid_of_abs = reciprocal<T>(e + 1.f);
    p = PACK_OF(x[i] > 0.f ? sigmoid_of_abs[i] : e[i] * sigmoid_of_abs[i]);
    // log(1 + e) = 2 atanh(e / (2 + e)), whose series converges quickly for e up to 1.
    const auto t = e * reciprocal<T>(e + 2.f);
    const auto u = PACK_OF(t[i] < 1e-6f ? Vec{} : t[i] * t[i]);
    const auto series = 1.f + u * (1 / 3.f + u * (1 / 5.f + u * (1 / 7.f + u * (1 / 9.f + u * (1 / 11.f)))));
    softplus = PACK_OF(x[i] < 0.f ? Vec{} : x[i]) + 2.f * t * series;
    const auto power = p * (squared ? p : PACK_OF(square_root(p[i])));
    modulator = PACK_OF(x[i] < -18.f ? Vec{} : power[i]);  // negligible, and its products would be slow denormals
  }
};

template <class T>
void forward(int threads, const void* x, i64 count, double gamma, float* out) {
  std::vector<double> parts(threads);
  parallel_for(threads, ceil_div(count, CHUNK), count, [=, &parts](i64 thread, i64 chunk, i64 last) {
    for (; chunk < last; chunk++) {
      auto sums = PACK_OF(Vec{});
      for (i64 at = chunk * CHUNK, end = std::min(at + CHUNK, count); at < end; at += STEP) {
        const Background<T> b(load_pack<N>((const T*)x + at, end - at), gamma == 2);
        sums = sums + PACK_OF(keep_first(b.modulator[i] * b.softplus[i], end - at - i * LANES));
      }
      UNROLL for (int i = 0; i < N; i++) parts[thread] += horizontal_sum(sums[i]);
    }
  });
  reduce_threads(parts, threads);
  *out = parts[0];
}

template <class T>
void backward(int threads, const void* x, i64 count, double gamma, const float* grad, void* out) {
  const float scale = *grad, power = gamma;
  parallel_for(threads, ceil_div(count, STEP), count, [=](i64, i64 begin, i64 end) {
    for (i64 at = begin * STEP; at < end * STEP; at += STEP) {
      const Background<T> b(load_pack<N>((const T*)x + at, count - at), gamma == 2);
      store_pack((T*)out + at, scale * b.modulator * (power * (1.f - b.p) * b.softplus + b.p), count - at);
    }
  });
}
}  // namespace

KERNEL(focal_forward, const void* x, i64 count, double gamma, float* out) { BY_TYPE(forward, x, count, gamma, out); }

KERNEL(focal_backward, const void* x, i64 count, double gamma, const float* grad, void* out) {
  BY_TYPE(backward, x, count, gamma, grad, out);
}
