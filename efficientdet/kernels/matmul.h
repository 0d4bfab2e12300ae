// The innermost tile of an fp32 matrix product.
#pragma once
#include "simd.h"

// 4 x 3 accumulators, 3 vectors of B and one broadcast value of A fill AVX2's 16 registers.
constexpr int TILE_ROWS = 4, TILE_VECTORS = 3;
constexpr i64 TILE_COLUMNS = TILE_VECTORS * LANES;

struct Strided {
  const float* data;
  i64 row_stride, column_stride;
};

// sums[row * VECTORS + v] += the sum over k of a[row, k] * (vector v of b's row k). B's rows are B_STRIDE apart.
template <int ROWS, int VECTORS, i64 B_STRIDE>
static INLINE void multiply_tile(Strided a, const float* b, i64 depth, Pack<ROWS * VECTORS>& sums) {
  const float *column = a.data, *end = b + depth * B_STRIDE;
  _Pragma("GCC unroll 2") for (; b != end; b += B_STRIDE, column += a.column_stride) {
    Pack<VECTORS> b_row;
    UNROLL for (int v = 0; v < VECTORS; v++) b_row[v] = in_register(load(b + v * LANES));
    UNROLL for (int row = 0; row < ROWS; row++) {
      const Vec value = splat(column[row * a.row_stride]);
      UNROLL for (int v = 0; v < VECTORS; v++) sums[row * VECTORS + v] += value * b_row[v];
    }
  }
}
