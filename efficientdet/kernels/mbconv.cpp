// The wide half of an inverted residual block, for inference in fp32: 1x1 convolution, SiLU, depthwise convolution, SiLU
// and each channel's sum. The first convolution's result, the network's largest map, exists only a tile at a time.
#include "tiles.h"

namespace {
constexpr i64 TILE_PLACES = 4096;  // taller than usual, because the rows that two tiles share are computed twice

struct Expansion {
  const float *x, *weight, *bias;  // `weight` is blocks of sixteen outputs x `inputs` x 16
  i64 inputs;

  template <int PIXELS>
  INLINE void run(Vec* to, i64 pixel, i64 c, i64 left) const {
    const float *from = x + pixel * inputs, *w = weight + c * inputs;
    Vec sums[PIXELS];
#pragma GCC unroll 8
    for (int i = 0; i < PIXELS; i++) sums[i] = load(bias + c, left);
    for (i64 input = 0; input < inputs; input++) {
      Vec column = load(w + input * LANES, LANES);
#pragma GCC unroll 8
      for (int i = 0; i < PIXELS; i++) sums[i] += column * from[i * inputs + input];
    }
#pragma GCC unroll 8
    for (int i = 0; i < PIXELS; i++) to[i] = silu<float>(sums[i]);
  }
};

template <class T, int K, int STRIDE>
void expand_and_convolve(int threads, Expansion expansion, const T* weight, const T* bias, Shape s, T* y, T* sums) {
  const i64 C = s.C, images = s.images, blocks = blocks_of(C), ahead = s.out_w * C;
  std::vector<Vec> parts(threads * images * blocks);
  auto read = [=](Vec* to, i64 pixel, i64 columns, i64 c) {
    i64 column = 0;
    for (; column + RUN <= columns; column += RUN) expansion.run<RUN>(to + column, pixel + column, c, C - c);
    for (; column < columns; column++) expansion.run<1>(to + column, pixel + column, c, C - c);
  };
  auto write = [=, part = parts.data()](i64 thread, i64 image, i64 pixel, i64 c, Vec v) ALWAYS_INLINE {
    v = silu<T>(v);
    part[(thread * images + image) * blocks + c / LANES] += v;
    store(y + pixel * C + c, C - c, v, ahead);
  };
  Tiles<K, STRIDE>(s, TILE_PLACES).convolve(threads, weight, bias, false, read, write);
  for (size_t at = images * blocks; at < parts.size(); at++) parts[at % (images * blocks)] += parts[at];
  for (i64 image = 0; image < images; image++)
    for (i64 c = 0; c < C; c += LANES) store(sums + image * C + c, C - c, parts[image * blocks + c / LANES]);
}
}  // namespace

KERNEL(expansion_forward, GEOMETRY, const float* x, i64 inputs, const float* expand_weight, const float* expand_bias,
       const float* weight, const float* bias, float* y, float* sums) {
  using T = float;
  BY_GEOMETRY(expand_and_convolve, threads, {x, expand_weight, expand_bias, inputs}, weight, bias,
              {images, C, in_h, in_w, out_h, out_w, top, left, 1}, y, sums);
}
