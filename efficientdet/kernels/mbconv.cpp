// The wide half of an inverted residual block, for inference in fp32: 1x1 convolution, activation, depthwise
// convolution, activation and each channel's sum. The first convolution's result, the network's largest map, exists
// only in a ring buffer of K rows.
#include "activation.h"
#include "depthwise_conv.h"
#include "matmul.h"

namespace {
// Channels that are computed together. It is the same for every instruction set, because the packed weight depends on
// it, and it divides the expanded widths of all EfficientNets.
constexpr i64 GROUP = 48;
static_assert(GROUP % TILE_COLUMNS == 0);

struct Expansion {
  const float *x, *weight, *bias;  // `weight` is groups x `inputs` x GROUP
  i64 inputs;
};

template <int PIXELS>
INLINE void expand_tile(const float* x, i64 inputs, const float* weight, const float* bias, float* to) {
  constexpr int N = PIXELS * TILE_VECTORS;
  auto sums = PACK_OF(load(bias + i % TILE_VECTORS * LANES));
  multiply_tile<PIXELS, TILE_VECTORS, GROUP>({x, inputs, 1}, weight, inputs, sums);
  UNROLL for (int i = 0; i < N; i++) store(to + i / TILE_VECTORS * GROUP + i % TILE_VECTORS * LANES, sums[i]);
}

// The activation, in place. It is a pass of its own because a tile's accumulators leave SiLU no registers.
template <int ACT>
INLINE void activate(float* values, i64 count) {
  constexpr int N = 2 * TILE_VECTORS;
  for (i64 at = 0; at < count; at += N * LANES)
    store_pack(values + at, activation<float, ACT>(load_pack<N>(values + at)));
}

// One row of `width` pixels x GROUP, with room for one more pixel.
__attribute__((noinline)) void expand_row(const float* x, i64 width, i64 inputs, const float* weight, const float* bias,
                                          float* row, i64 act) {
  for (i64 c = 0; c < GROUP; c += TILE_COLUMNS) {
    i64 pixel = 0;
    for (; pixel + TILE_ROWS <= width; pixel += TILE_ROWS)
      expand_tile<TILE_ROWS>(x + pixel * inputs, inputs, weight + c, bias + c, row + pixel * GROUP + c);
    for (; pixel < width; pixel++)
      expand_tile<1>(x + pixel * inputs, inputs, weight + c, bias + c, row + pixel * GROUP + c);
  }
  by_activation<SILU, RELU6>(act, [=](auto ACT) ALWAYS_INLINE { activate<ACT()>(row, width * GROUP); });
}

// Output rows [begin, end) of one image's group of channels that starts at `c`. Adds the channels' sums to `sums`.
template <int K, int STRIDE, int ACT>
void convolve_group(Expansion e, Shape s, const Vec* taps, const float* bias, i64 image, i64 c, i64 begin, i64 end,
                    float* ring, float* y, float* sums) {
  const i64 C = s.C, channels = std::min(GROUP, C - c), row_size = (s.in_w + 1) * GROUP;
  float expand_bias[GROUP] = {};
  if (e.bias) std::copy_n(e.bias + c, channels, expand_bias);
  taps += c / LANES * K * K;
  if (bias) bias += c;
  for (i64 row = begin, expanded = 0; row < end; row++) {
    Window<float, K, STRIDE> window{{}, s.in_w, s.out_w, s.left, GROUP};
    for (int ky = 0; ky < K; ky++) {
      const i64 in_row = row * STRIDE - s.top + ky;
      if (in_row < 0 || in_row >= s.in_h) continue;
      float* slot = ring + in_row % K * row_size;
      window.rows[ky] = slot;
      if (in_row < expanded) continue;
      const float* x = e.x + (image * s.in_h + in_row) * s.in_w * e.inputs;
      expand_row(x, s.in_w, e.inputs, e.weight + c * e.inputs, expand_bias, slot, ACT);
      expanded = in_row + 1;
    }
    float* out = y + (image * s.out_h + row) * s.out_w * C + c;
    float row_sums[GROUP] = {};
    window.for_each_tile(channels, [&](auto tile) ALWAYS_INLINE {
      auto convolved = window.convolve(tile, taps, bias);
      float* to = out + tile.column * C + tile.c;
      Vec sum = load(row_sums + tile.c);
      constexpr int N = TILE / 2;  // as many sigmoids as the registers hold
      UNROLL for (int first = 0; first < TILE; first += N) {
        auto results = activation<float, ACT>(PACK_OF(convolved[first + i]));
        UNROLL for (int i = 0; i < N; i++, to = opaque(to + C)) {
          if (!tile.has_output(first + i)) continue;
          prefetch<1>(to + s.out_w * C);
          store(to, results[i], tile.lanes);
          sum += results[i];
        }
      }
      store(row_sums + tile.c, sum);
    });
    for (i64 i = 0; i < channels; i++) sums[c + i] += row_sums[i];
  }
}

template <int K, int STRIDE, int ACT>
void expand_and_convolve(int threads, Expansion e, const float* weight, const float* bias, Shape s, float* y,
                         float* sums) {
  const auto taps = pack_taps(weight, s.C, K * K);
  const i64 groups = ceil_div(s.C, GROUP), lines = s.images * groups * s.out_h;
  std::vector<float> parts(threads * s.images * s.C);
  parallel_for(threads, lines, lines * s.out_w * GROUP, [&](i64 thread, i64 begin, i64 end) {
    std::vector<Vec> ring(K * (s.in_w + 1) * GROUP / LANES);
    for (i64 job = begin / s.out_h; job * s.out_h < end; job++) {
      const i64 image = job / groups, first = job * s.out_h;
      convolve_group<K, STRIDE, ACT>(e, s, taps.data(), bias, image, job % groups * GROUP,
                                     std::max<i64>(begin - first, 0), std::min(end - first, s.out_h),
                                     (float*)ring.data(), y, &parts[(thread * s.images + image) * s.C]);
    }
  });
  reduce_threads(parts, threads);
  std::copy_n(parts.begin(), s.images * s.C, sums);
}
}  // namespace

KERNEL(expansion_forward, GEOMETRY, const float* x, i64 inputs, const float* expand_weight, const float* expand_bias,
       const float* weight, const float* bias, i64 act, float* y, float* sums) {
  const Expansion expansion{x, expand_weight, expand_bias, inputs};
  const Shape shape{images, C, in_h, in_w, out_h, out_w, top, left};
  by_activation<SILU, RELU6>(act, [&](auto act_constant) {
    constexpr int ACT = decltype(act_constant)::value;
    by_geometry(kernel, stride, [&](auto K, auto STRIDE) {
      expand_and_convolve<K(), STRIDE(), ACT>(threads, expansion, weight, bias, shape, y, sums);
    });
  });
}
