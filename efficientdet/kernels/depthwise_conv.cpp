// Depthwise convolution, forward and backward.
#include "tiles.h"

namespace {
template <class T>
INLINE auto copy_of(const T* x, Shape s) {
  return [=](Vec* to, i64 pixel, i64 columns, i64 c) {
    const i64 C = s.C, ahead = s.in_w * C, spread = s.spread;
    const T* from = x + pixel * C + c;
    for (i64 column = 0; column < columns; column++) to[column * spread] = load(from + column * C, C - c, ahead);
  };
}

template <class T, int K, int STRIDE>
void convolve(int threads, const T* x, const float* weight, const float* bias, bool flipped, Shape s, T* y) {
  const i64 C = s.C, ahead = s.out_w * C;
  auto write = [=](i64, i64, i64 pixel, i64 c, Vec v) ALWAYS_INLINE { store(y + pixel * C + c, C - c, v, ahead); };
  Tiles<K, STRIDE>(s).convolve(threads, weight, bias, flipped, copy_of(x, s), write);
}

template <class T, int K, int STRIDE>
void weight_gradient(int threads, const T* x, const T* grad, Shape s, float* out) {
  i64 each_thread = blocks_of(s.C) * K * K;
  std::vector<Vec> parts(threads * each_thread);
  Tiles<K, STRIDE> tiles(s);
  tiles.each(threads, copy_of(x, s), [&](i64 thread, const Vec* tile, i64 image, i64 first_row, i64 rows, i64 c) {
    const i64 C = s.C, width = tiles.width, out_w = s.out_w;
    Vec sums[K * K] = {};
    for (i64 row = 0; row < rows; row++) {
      const T* from = grad + (image * s.out_h + first_row + row) * out_w * C + c;
      for (i64 column = 0; column < out_w; column++) {
        Vec g = load(from + column * C, C - c, out_w * C);
        const Vec* corner = tile + (row * width + column) * STRIDE;
#pragma GCC unroll 25
        for (int k = 0; k < K * K; k++) sums[k] += g * corner[k / K * width + k % K];
      }
    }
#pragma GCC unroll 25
    for (int k = 0; k < K * K; k++) parts[thread * each_thread + c / LANES * K * K + k] += sums[k];
  });
  for (int thread = 1; thread < threads; thread++)
    for (i64 at = 0; at < each_thread; at++) parts[at] += parts[thread * each_thread + at];
  for (i64 c = 0; c < s.C; c++)
    for (int k = 0; k < K * K; k++) out[c * K * K + k] = parts[c / LANES * K * K + k][c % LANES];
}

template <class T>
void any_convolve(int threads, i64 kernel, i64 stride, const void* x, const float* weight, const float* bias,
                  bool flipped, Shape s, void* y) {
  BY_GEOMETRY(convolve, threads, (const T*)x, weight, bias, flipped, s, (T*)y);
}

template <class T>
void any_weight_gradient(int threads, i64 kernel, i64 stride, const void* x, const void* grad, Shape s, float* out) {
  BY_GEOMETRY(weight_gradient, threads, (const T*)x, (const T*)grad, s, out);
}
}  // namespace

KERNEL(depthwise_forward, GEOMETRY, const void* x, const float* weight, const float* bias, void* y) {
  BY_TYPE(any_convolve, kernel, stride, x, weight, bias, false, {images, C, in_h, in_w, out_h, out_w, top, left, 1}, y);
}

KERNEL(depthwise_input_gradient, GEOMETRY, const void* grad, const float* weight, void* out) {
  Shape transposed{images, C, out_h, out_w, in_h, in_w, kernel - 1 - top, kernel - 1 - left, stride};
  BY_TYPE(any_convolve, kernel, 1, grad, weight, nullptr, true, transposed, out);
}

KERNEL(depthwise_weight_gradient, GEOMETRY, const void* x, const void* grad, float* out) {
  BY_TYPE(any_weight_gradient, kernel, stride, x, grad, {images, C, in_h, in_w, out_h, out_w, top, left, 1}, out);
}
