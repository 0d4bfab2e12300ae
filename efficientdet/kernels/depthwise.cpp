// Depthwise convolution on channels-last maps. A band of rows of sixteen channels is copied into a small fp32 tile
// that holds the padding too, so the arithmetic needs no bounds checks and the map is never padded.
#include "lanes.h"

namespace {
constexpr i64 RUN = 8;  // outputs along a row that are computed together

struct Shape {
  i64 images, C, in_h, in_w, out_h, out_w, top, left;
  i64 spread;  // 2 puts zeros between the input's pixels, which turns a convolution into its stride-2 transpose
};

template <class T, int K, int STRIDE>
struct Tiles {
  Shape s;
  i64 width, band, bands;
  explicit Tiles(Shape shape) : s(shape), width((blocks_of(s.out_w, RUN) * RUN - 1) * STRIDE + K) {
    band = std::min(s.out_h, std::max<i64>(4, 1024 / (width * STRIDE)));
    bands = blocks_of(s.out_h, band);
  }

  // Calls work(thread, tile, image, first output row, rows, c).
  template <class Work>
  INLINE void each(int threads, const T* x, Work work) const {
    i64 blocks = blocks_of(s.C);
    share_out(threads, s.images * bands * blocks, s.images * s.out_h * s.out_w * s.C, [&](i64 thread, i64 job, i64 end) {
      std::vector<Vec> tile(((band - 1) * STRIDE + K) * width);
      for (; job < end; job++) {
        i64 c = job % blocks * LANES, row = job / blocks % bands * band, image = job / blocks / bands;
        i64 rows = std::min(band, s.out_h - row);
        fill(tile.data(), x + image * s.in_h * s.in_w * s.C + c, row * STRIDE - s.top, (rows - 1) * STRIDE + K, s.C - c);
        work(thread, tile.data(), image, row, rows, c);
      }
    });
  }

  // Columns that no pixel reaches stay zero from one tile to the next.
  INLINE void fill(Vec* tile, const T* x, i64 first_row, i64 rows, i64 left) const {
    const i64 C = s.C, ahead = s.in_w * C, spread = s.spread;
    const i64 columns = std::min(s.in_w, blocks_of(width - s.left, spread));
    for (i64 y = first_row; y < first_row + rows; y++, tile += width) {
      if (y < 0 || y % spread || y / spread >= s.in_h) {
        std::fill(tile, tile + width, Vec{});
        continue;
      }
      const T* from = x + y / spread * s.in_w * C;
      Vec* to = tile + s.left;
      for (i64 column = 0; column < columns; column++) to[column * spread] = load(from + column * C, left, ahead);
    }
  }
};

template <class T, int K, int STRIDE>
void convolve(int threads, const T* x, const float* weight, const float* bias, bool flipped, Shape s, T* y) {
  std::vector<Vec> taps(blocks_of(s.C) * K * K);
  for (i64 c = 0; c < s.C; c++)
    for (int k = 0; k < K * K; k++) taps[c / LANES * K * K + k][c % LANES] = weight[c * K * K + (flipped ? K * K - 1 - k : k)];
  Tiles<T, K, STRIDE> tiles(s);
  tiles.each(threads, x, [&](i64, const Vec* tile, i64 image, i64 first_row, i64 rows, i64 c) {
    const i64 C = s.C, width = tiles.width, out_w = s.out_w;
    const Vec *w = &taps[c / LANES * K * K], start = bias ? load(bias + c, C - c) : Vec{};
    for (i64 row = 0; row < rows; row++)
      for (i64 column = 0; column < out_w; column += RUN) {
        Vec sums[RUN];
#pragma GCC unroll 8
        for (int i = 0; i < RUN; i++) sums[i] = start;
#pragma GCC unroll 1
        for (int ky = 0; ky < K; ky++) {
          const Vec* line = tile + (row * STRIDE + ky) * width + column * STRIDE;
#pragma GCC unroll 5
          for (int kx = 0; kx < K; kx++)
#pragma GCC unroll 8
            for (int i = 0; i < RUN; i++) sums[i] += w[ky * K + kx] * line[i * STRIDE + kx];
        }
        T* to = y + ((image * s.out_h + first_row + row) * out_w + column) * C + c;
#pragma GCC unroll 8
        for (int i = 0; i < RUN; i++)
          if (column + i < out_w) store(to + i * C, C - c, sums[i], out_w * C);
      }
  });
}

template <class T, int K, int STRIDE>
void weight_gradient(int threads, const T* x, const T* grad, Shape s, float* out) {
  i64 each_thread = blocks_of(s.C) * K * K;
  std::vector<Vec> parts(threads * each_thread);
  Tiles<T, K, STRIDE> tiles(s);
  tiles.each(threads, x, [&](i64 thread, const Vec* tile, i64 image, i64 first_row, i64 rows, i64 c) {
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

#define BY_GEOMETRY(f, ...)                                                             \
  (kernel == 3 ? (stride == 1 ? f<T, 3, 1>(__VA_ARGS__) : f<T, 3, 2>(__VA_ARGS__)) \
               : (stride == 1 ? f<T, 5, 1>(__VA_ARGS__) : f<T, 5, 2>(__VA_ARGS__)))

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

#define GEOMETRY i64 images, i64 C, i64 in_h, i64 in_w, i64 out_h, i64 out_w, i64 top, i64 left, i64 kernel, i64 stride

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
