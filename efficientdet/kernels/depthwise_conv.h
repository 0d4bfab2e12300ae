// Depthwise convolution on channels-last maps, one output row at a time. A tile is TILE outputs along the row for one
// vector of channels. Padding is never stored: the tiles at a row's ends skip the inputs that lie outside it.
#pragma once
#include "simd.h"

constexpr int TILE = 8;  // with a row of five weights and one input, the accumulators fit in AVX2's 16 registers

struct Shape {
  i64 images, C, in_h, in_w, out_h, out_w, top, left;
};

#define GEOMETRY i64 images, i64 C, i64 in_h, i64 in_w, i64 out_h, i64 out_w, i64 top, i64 left, i64 kernel, i64 stride

// Calls work(kernel, stride), with both as compile-time constants.
template <class Work>
static INLINE void by_geometry(i64 kernel, i64 stride, Work work) {
  if (kernel == 3 && stride == 1) work(Constant<3>{}, Constant<1>{});
  else if (kernel == 3) work(Constant<3>{}, Constant<2>{});
  else if (stride == 1) work(Constant<5>{}, Constant<1>{});
  else work(Constant<5>{}, Constant<2>{});
}

// torch's C x `taps` weights as C / LANES x `taps` vectors.
static inline std::vector<Vec> pack_taps(const float* weight, i64 C, int taps, bool flipped = false) {
  std::vector<Vec> packed(ceil_div(C, LANES) * taps);
  for (i64 c = 0; c < C; c++) {
    float* to = (float*)&packed[c / LANES * taps] + c % LANES;
    for (int k = 0; k < taps; k++) to[k * LANES] = weight[c * taps + (flipped ? taps - 1 - k : k)];
  }
  return packed;
}

// The K input rows of one output row. SPREAD 2 acts as if there were zeros between the input's pixels, which turns a
// convolution into the transpose of one with stride 2.
template <class T, int K, int STRIDE, int SPREAD = 1>
struct Window {
  static constexpr int SPAN = ((TILE - 1) * STRIDE + K - 1) / SPREAD + 1;  // input columns that a tile reads

  const T* rows[K];  // null where the row is padding
  i64 in_w, out_w, left;
  i64 pitch;  // values from one input pixel to the next

  struct Tile {
    i64 column, input_column;  // of its first output and first input, either of which may be negative
    uint32_t outputs, inputs;  // bit masks of those that are inside the map
    i64 c, lanes;

    INLINE bool has_output(int i) const { return outputs >> i & 1; }
  };

  // Calls work(tile) for each tile of the row. It is inlined three times, so that most tiles check no bounds.
  template <class Work>
  INLINE void for_each_tile(i64 channels, Work work) const {
    for (i64 column = -(left % SPREAD); column < out_w; column += TILE) {
      const i64 first = (column * STRIDE - left) / SPREAD;
      const uint32_t outputs = inside(column, TILE, out_w), inputs = inside(first, SPAN, in_w);
      constexpr uint32_t ALL_OUTPUTS = (1u << TILE) - 1, ALL_INPUTS = (1u << SPAN) - 1;
      i64 c = 0;
      if (outputs == ALL_OUTPUTS && inputs == ALL_INPUTS) {
        for (; c + LANES <= channels; c += LANES) work(Tile{column, first, ALL_OUTPUTS, ALL_INPUTS, c, LANES});
      } else {
        for (; c + LANES <= channels; c += LANES) work(Tile{column, first, opaque(outputs), opaque(inputs), c, LANES});
      }
      if (c < channels) work(Tile{column, first, outputs, inputs, c, (channels - c) % LANES});
    }
  }

  // Calls use(output, kx, input vector) for each product of kernel row `ky`, and loads each input only once.
  template <class Use>
  INLINE void for_each_product(Tile tile, int ky, Use use) const {
    const T* from = rows[ky] + tile.input_column * pitch + tile.c;
    const uint32_t inputs = tile.inputs;
    UNROLL for (int j = 0; j < SPAN; j++, from = opaque(from + pitch)) {
      if (__builtin_expect(!(inputs >> j & 1), 0)) continue;
      const Vec input = in_register(load(from, tile.lanes));
      UNROLL for (int kx = 0; kx < K; kx++) {
        const int offset = j * SPREAD - kx;
        if (offset >= 0 && offset % STRIDE == 0 && offset / STRIDE < TILE) use(offset / STRIDE, kx, input);
      }
    }
  }

  // `taps` are from pack_taps. `bias` may be null.
  INLINE Pack<TILE> convolve(Tile tile, const Vec* taps, const float* bias) const {
    const Vec start = bias ? load(bias + tile.c, tile.lanes) : Vec{};
    auto sums = Pack<TILE>::of([=](int) ALWAYS_INLINE { return start; });
    taps += (uint64_t)tile.c / LANES * K * K;
    NO_UNROLL for (int ky = 0; ky < K; ky++, taps += K) {
      if (!rows[ky]) continue;
      auto weights = load_pack<K>((const float*)taps);
      for_each_product(tile, ky, [&](int i, int kx, Vec input) ALWAYS_INLINE { sums[i] += weights[kx] * input; });
    }
    return sums;
  }

 private:
  // Bit i is set if 0 <= first + i < size.
  static INLINE uint32_t inside(i64 first, i64 count, i64 size) {
    return ((1u << std::clamp<i64>(size - first, 0, count)) - 1) & ~((1u << std::clamp<i64>(-first, 0, count)) - 1);
  }
};
