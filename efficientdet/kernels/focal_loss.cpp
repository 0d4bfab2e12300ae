// Focal loss of logits that are all background, p^gamma * softplus(x), for gamma 2 or 1.5.
#include "lanes.h"

namespace {
constexpr i64 CHUNK = 4096;  // few enough to be summed in fp32

template <class T>
struct Background {
  Vec p, softplus, focus;
  INLINE Background(Vec x, bool squared) {
    Vec small = exponential<T>(x > 0.f ? -x : x), large = reciprocal<T>(1.f + small);
    p = x > 0.f ? large : small * large;
    // log(1 + e) = 2 atanh(e / (2 + e)), whose series converges quickly for e up to 1.
    Vec t = small * reciprocal<T>(2.f + small), u = t * t;
    u = u < 1e-12f ? Vec{} : u;
    Vec series = 1.f + u * (1 / 3.f + u * (1 / 5.f + u * (1 / 7.f + u * (1 / 9.f + u * (1 / 11.f)))));
    softplus = (x < 0.f ? Vec{} : x) + 2.f * t * series;
    Vec root = p;
    if (!squared)
      for (int lane = 0; lane < LANES; lane++) root[lane] = std::sqrt(p[lane]);
    focus = x < -18.f ? Vec{} : p * root;  // nothing, and its products would be slow denormals
  }
};

template <class T>
void forward(int threads, const void* x, i64 count, double gamma, float* out) {
  std::vector<double> parts(threads);
  const Vec lane{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  share_out(threads, blocks_of(count, CHUNK), count, [=, &parts](i64 thread, i64 chunk, i64 last) {
    for (; chunk < last; chunk++) {
      Vec sum{};
      for (i64 at = chunk * CHUNK, end = std::min(at + CHUNK, count); at < end; at += LANES) {
        Background<T> b(load((const T*)x + at, end - at), gamma == 2);
        sum += lane < (float)(end - at) ? b.focus * b.softplus : Vec{};
      }
      parts[thread] += total(sum);
    }
  });
  double sum = 0;
  for (double part : parts) sum += part;
  *out = sum;
}

template <class T>
void backward(int threads, const void* x, i64 count, double gamma, const float* grad, void* out) {
  const float scale = *grad, power = gamma;
  share_out(threads, blocks_of(count), count, [=](i64, i64 block, i64 last) {
    for (i64 at = block * LANES; at < last * LANES; at += LANES) {
      Background<T> b(load((const T*)x + at, count - at), gamma == 2);
      store((T*)out + at, count - at, scale * b.focus * (power * (1.f - b.p) * b.softplus + b.p));
    }
  });
}
}  // namespace

KERNEL(focal_forward, const void* x, i64 count, double gamma, float* out) { BY_TYPE(forward, x, count, gamma, out); }

KERNEL(focal_backward, const void* x, i64 count, double gamma, const float* grad, void* out) {
  BY_TYPE(backward, x, count, gamma, grad, out);
}
