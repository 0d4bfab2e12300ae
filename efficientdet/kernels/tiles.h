// Depthwise convolution on channels-last maps. A band of rows of sixteen channels is put in a small fp32 tile that holds
// the padding too, so the arithmetic needs no bounds checks and the map is never padded.
#pragma once
#include "lanes.h"

constexpr i64 RUN = 8;  // outputs along a row that are computed together

struct Shape {
  i64 images, C, in_h, in_w, out_h, out_w, top, left;
  i64 spread;  // 2 puts zeros between the input's pixels, which turns a convolution into its stride-2 transpose
};

#define GEOMETRY i64 images, i64 C, i64 in_h, i64 in_w, i64 out_h, i64 out_w, i64 top, i64 left, i64 kernel, i64 stride
#define BY_GEOMETRY(f, ...)                                                        \
  (kernel == 3 ? (stride == 1 ? f<T, 3, 1>(__VA_ARGS__) : f<T, 3, 2>(__VA_ARGS__)) \
               : (stride == 1 ? f<T, 5, 1>(__VA_ARGS__) : f<T, 5, 2>(__VA_ARGS__)))

template <int K, int STRIDE>
struct Tiles {
  Shape s;
  i64 width, band, bands;
  explicit Tiles(Shape shape, i64 places = 1024)
      : s(shape), width((blocks_of(s.out_w, RUN) * RUN - 1) * STRIDE + K) {
    band = std::min(s.out_h, std::max<i64>(4, places / (width * STRIDE)));
    bands = blocks_of(s.out_h, band);
  }

  // Has read(to, first pixel, pixels, c) supply each row of a tile, then calls work(thread, tile, image, first output
  // row, rows, c). Columns that no pixel reaches stay zero from one tile to the next.
  template <class Read, class Work>
  INLINE void each(int threads, Read read, Work work) const {
    const i64 blocks = blocks_of(s.C), spread = s.spread, columns = std::min(s.in_w, blocks_of(width - s.left, spread));
    share_out(threads, s.images * bands * blocks, s.images * s.out_h * s.out_w * s.C, [&](i64 thread, i64 job, i64 end) {
      std::vector<Vec> tile(((band - 1) * STRIDE + K) * width);
      for (; job < end; job++) {
        i64 c = job % blocks * LANES, row = job / blocks % bands * band, image = job / blocks / bands;
        i64 rows = std::min(band, s.out_h - row), first = row * STRIDE - s.top;
        Vec* line = tile.data();
        for (i64 y = first; y < first + (rows - 1) * STRIDE + K; y++, line += width) {
          if (y < 0 || y % spread || y / spread >= s.in_h) std::fill(line, line + width, Vec{});
          else read(line + s.left, (image * s.in_h + y / spread) * s.in_w, columns, c);
        }
        work(thread, tile.data(), image, row, rows, c);
      }
    });
  }

  // Calls write(thread, image, pixel, c, result) for each output.
  template <class Read, class Write>
  INLINE void convolve(int threads, const float* weight, const float* bias, bool flipped, Read read, Write write) const {
    std::vector<Vec> taps(blocks_of(s.C) * K * K);
    for (i64 c = 0; c < s.C; c++)
      for (int k = 0; k < K * K; k++) taps[c / LANES * K * K + k][c % LANES] = weight[c * K * K + (flipped ? K * K - 1 - k : k)];
    each(threads, read, [&](i64 thread, const Vec* tile, i64 image, i64 first_row, i64 rows, i64 c) {
      const i64 across = width, out_w = s.out_w, first_line = image * s.out_h + first_row;
      const Vec *w = &taps[c / LANES * K * K], start = bias ? load(bias + c, s.C - c) : Vec{};
      const Write own = write;  // a copy can stay in registers
      for (i64 row = 0; row < rows; row++)
        for (i64 column = 0; column < out_w; column += RUN) {
          Vec sums[RUN];
#pragma GCC unroll 8
          for (int i = 0; i < RUN; i++) sums[i] = start;
#pragma GCC unroll 1
          for (int ky = 0; ky < K; ky++) {
            const Vec* line = tile + (row * STRIDE + ky) * across + column * STRIDE;
#pragma GCC unroll 5
            for (int kx = 0; kx < K; kx++)
#pragma GCC unroll 8
              for (int i = 0; i < RUN; i++) sums[i] += w[ky * K + kx] * line[i * STRIDE + kx];
          }
#pragma GCC unroll 8
          for (int i = 0; i < RUN; i++)
            if (column + i < out_w) own(thread, image, (first_line + row) * out_w + column + i, c, sums[i]);
        }
    });
  }
};
