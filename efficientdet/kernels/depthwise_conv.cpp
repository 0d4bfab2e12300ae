// Depthwise convolution, forward and backward.
#include "depthwise_conv.h"

namespace {
// The window of output row `line`, which counts through all images.
template <int K, int STRIDE, int SPREAD, class T>
INLINE Window<T, K, STRIDE, SPREAD> window_of(const T* x, Shape s, i64 line) {
  Window<T, K, STRIDE, SPREAD> window{{}, s.in_w, s.out_w, s.left, s.C};
  const i64 image = line / s.out_h, top = line % s.out_h * STRIDE - s.top;
  for (int ky = 0; ky < K; ky++) {
    const i64 y = top + ky;
    if (y >= 0 && y % SPREAD == 0 && y / SPREAD < s.in_h)
      window.rows[ky] = x + (image * s.in_h + y / SPREAD) * s.in_w * s.C;
  }
  return window;
}

// The first input row that the next output row needs and this one does not.
template <int K, int STRIDE, int SPREAD, class T>
INLINE const T* next_input_row(const T* x, Shape s, i64 line) {
  const i64 y = (line % s.out_h * STRIDE - s.top + K - 1) / SPREAD + 1;
  return x + (line / s.out_h * s.in_h + y) * s.in_w * s.C;
}

// How many of a row's outputs are finished before this tile. Each tile prefetches from that far into the next row.
template <class Tile>
INLINE i64 progress(Tile tile, i64 C) { return tile.column * C + tile.c * TILE; }

template <class T, int K, int STRIDE, int SPREAD>
void convolve(int threads, const T* x, const float* weight, const float* bias, bool flipped, Shape s, T* y) {
  const auto packed = pack_taps(weight, s.C, K * K, flipped);
  const Vec* taps = packed.data();
  const i64 C = s.C, lines = s.images * s.out_h, line_size = s.out_w * C;
  parallel_for(threads, lines, lines * line_size, [=](i64, i64 line, i64 end) ALWAYS_INLINE {
    for (; line < end; line++) {
      const auto window = window_of<K, STRIDE, SPREAD>(x, s, line);
      const T* upcoming = next_input_row<K, STRIDE, SPREAD>(x, s, line);
      T* out = y + line * line_size;
      window.for_each_tile(C, [&](auto tile) ALWAYS_INLINE {
        prefetch<TILE * LANES * STRIDE * STRIDE / SPREAD>(upcoming + progress(tile, C) * STRIDE * STRIDE / SPREAD);
        prefetch<TILE * LANES>(out + progress(tile, C) + line_size);
        auto sums = window.convolve(tile, taps, bias);
        T* to = out + tile.column * C + tile.c;
        UNROLL for (int i = 0; i < TILE; i++, to = opaque(to + C))
          if (tile.has_output(i)) store(to, sums[i], tile.lanes);
      });
    }
  });
}

template <class T, int K, int STRIDE>
void weight_gradient(int threads, const T* x, const T* grad, Shape s, float* out) {
  const i64 C = s.C, lines = s.images * s.out_h, line_size = s.out_w * C, size = ceil_div(C, LANES) * K * K;
  const i64 chunk = ceil_div(1024, s.out_w);  // summing few lines at a time keeps fp32's rounding error small
  std::vector<Vec> totals(threads * size);
  Vec* all = totals.data();
  parallel_for(threads, lines, lines * line_size, [=](i64 thread, i64 line, i64 end) ALWAYS_INLINE {
    std::vector<Vec> storage(size);
    Vec* partial = storage.data();
    for (; line < end; line++) {
      const auto window = window_of<K, STRIDE, 1>(x, s, line);
      const T *upcoming = next_input_row<K, STRIDE, 1>(x, s, line), *grad_row = grad + line * line_size;
      window.for_each_tile(C, [&](auto tile) ALWAYS_INLINE {
        prefetch<TILE * LANES * STRIDE * STRIDE>(upcoming + progress(tile, C) * STRIDE * STRIDE);
        prefetch<TILE * LANES>(grad_row + progress(tile, C) + line_size);
        Pack<TILE> grads;
        const T* from = grad_row + tile.column * C + tile.c;
        UNROLL for (int i = 0; i < TILE; i++, from = opaque(from + C))
          grads[i] = tile.has_output(i) ? load(from, tile.lanes) : Vec{};
        Vec* to = partial + (uint64_t)tile.c / LANES * K * K;
        NO_UNROLL for (int ky = 0; ky < K; ky++, to += K) {
          if (!window.rows[ky]) continue;
          auto sums = load_pack<K>((const float*)to);
          window.for_each_product(tile, ky, [&](int i, int kx, Vec input) ALWAYS_INLINE {
            sums[kx] += grads[i] * input;
          });
          store_pack((float*)to, sums);
        }
      });
      if ((line + 1) % chunk == 0 || line + 1 == end)
        for (i64 i = 0; i < size; i++) all[thread * size + i] += std::exchange(partial[i], Vec{});
    }
  });
  reduce_threads(totals, threads);
  for (i64 c = 0; c < C; c++)
    for (int k = 0; k < K * K; k++) out[c * K * K + k] = totals[c / LANES * K * K + k][c % LANES];
}

template <class T>
void forward(int threads, i64 kernel, i64 stride, const void* x, const float* weight, const float* bias, Shape s,
             void* y) {
  by_geometry(kernel, stride, [&](auto K, auto STRIDE) {
    convolve<T, K(), STRIDE(), 1>(threads, (const T*)x, weight, bias, false, s, (T*)y);
  });
}

template <class T>
void backward_input(int threads, i64 kernel, i64 stride, const void* grad, const float* weight, Shape s, void* out) {
  const Shape transposed{s.images, s.C, s.out_h, s.out_w, s.in_h, s.in_w, kernel - 1 - s.top, kernel - 1 - s.left};
  by_geometry(kernel, stride, [&](auto K, auto STRIDE) {
    convolve<T, K(), 1, STRIDE()>(threads, (const T*)grad, weight, nullptr, true, transposed, (T*)out);
  });
}

template <class T>
void backward_weight(int threads, i64 kernel, i64 stride, const void* x, const void* grad, Shape s, float* out) {
  by_geometry(kernel, stride, [&](auto K, auto STRIDE) {
    weight_gradient<T, K(), STRIDE()>(threads, (const T*)x, (const T*)grad, s, out);
  });
}
}  // namespace

KERNEL(depthwise_forward, GEOMETRY, const void* x, const float* weight, const float* bias, void* y) {
  BY_TYPE(forward, kernel, stride, x, weight, bias, {images, C, in_h, in_w, out_h, out_w, top, left}, y);
}

KERNEL(depthwise_input_gradient, GEOMETRY, const void* grad, const float* weight, void* out) {
  BY_TYPE(backward_input, kernel, stride, grad, weight, {images, C, in_h, in_w, out_h, out_w, top, left}, out);
}

KERNEL(depthwise_weight_gradient, GEOMETRY, const void* x, const void* grad, float* out) {
  BY_TYPE(backward_weight, kernel, stride, x, grad, {images, C, in_h, in_w, out_h, out_w, top, left}, out);
}
