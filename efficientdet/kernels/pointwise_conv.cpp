// 1x1 convolution in fp32, as matrix products over `pixels` rows. EfficientDet's matrices are tall and narrow, so they
// are read where they lie, and the rows to come are prefetched during the arithmetic.
#include <memory>

#include "matmul.h"

namespace {
constexpr i64 BLOCK_ROWS = 48;  // rows that stay in the cache while every panel of the weight passes over them
constexpr i64 CHUNK_ROWS = 96;  // rows of a panel that stay in the first-level cache, in the weight's gradient

// Calls work(vectors) with the number of vectors that hold `columns`, at most TILE_VECTORS, as a constant.
template <class Work>
INLINE void by_vectors(i64 columns, Work work) {
  if (columns > 2 * LANES) work(Constant<3>{});
  else if (columns > LANES) work(Constant<2>{});
  else work(Constant<1>{});
}

// Calls work(row, rows as a constant) for tiles that cover [0, count). Narrow tiles are taller, so that they
// have enough accumulators to hide the latency of a multiply-add.
template <int VECTORS, class Work>
INLINE void for_each_tile(i64 count, Work work) {
  constexpr int ROWS = VECTORS == TILE_VECTORS ? TILE_ROWS : VECTORS == 2 ? 6 : 8;
  i64 row = 0;
  for (; row + ROWS <= count; row += ROWS) work(row, Constant<ROWS>{});
  if (ROWS > TILE_ROWS && row + TILE_ROWS <= count) {
    work(row, Constant<TILE_ROWS>{});
    row += TILE_ROWS;
  }
  for (; row < count; row++) work(row, Constant<1>{});
}

// Prefetches a range of memory in `steps` equal parts.
struct Prefetcher {
  const char* next;
  i64 lines_per_step;

  Prefetcher(const float* from, i64 count, i64 steps)
      : next((const char*)from), lines_per_step(ceil_div(count * sizeof(float), steps * CACHE_LINE)) {}
  INLINE void step() {
    NO_UNROLL for (i64 line = 0; line < lines_per_step; line++, next += CACHE_LINE) prefetch<1>(next);
  }
};

// Copies up to TILE_COLUMNS columns of `depth` rows, and fills the rest of the panel with zeros.
INLINE void pack_panel(Strided from, i64 depth, i64 columns, float* panel) {
  if (from.column_stride != 1) {
    for (i64 k = 0; k < depth; k++)
      for (i64 c = 0; c < TILE_COLUMNS; c++)
        panel[k * TILE_COLUMNS + c] = c < columns ? from.data[k * from.row_stride + c * from.column_stride] : 0.f;
    return;
  }
  for (i64 k = 0; k < depth; k++)
    store_pack(panel + k * TILE_COLUMNS, load_pack<TILE_VECTORS>(from.data + k * from.row_stride, columns));
}

// y = x b + bias, where x is rows x depth and b is depth x width.
void multiply(int threads, const float* x, i64 rows, i64 depth, Strided b, i64 width, const float* bias, float* y) {
  const i64 panels = ceil_div(width, TILE_COLUMNS), panel_size = depth * TILE_COLUMNS;
  const std::unique_ptr<Vec[]> storage(new Vec[panels * panel_size / LANES]);
  float* packed = (float*)storage.get();
  parallel_for(threads, panels, depth * width, [=](i64, i64 panel, i64 end) {
    for (; panel < end; panel++) {
      const i64 c = panel * TILE_COLUMNS;
      pack_panel({b.data + c * b.column_stride, b.row_stride, b.column_stride}, depth, width - c, packed + c * depth);
    }
  });
  parallel_for(threads, ceil_div(rows, TILE_ROWS), rows * (depth + width), [=](i64, i64 first_tile, i64 last_tile) {
    const i64 end = std::min(last_tile * TILE_ROWS, rows), tiles = panels * BLOCK_ROWS / TILE_ROWS;
    for (i64 first = first_tile * TILE_ROWS; first < end; first += BLOCK_ROWS) {
      Prefetcher next_x(x + (first + BLOCK_ROWS) * depth, BLOCK_ROWS * depth, tiles);
      Prefetcher next_y(y + (first + BLOCK_ROWS) * width, BLOCK_ROWS * width, tiles);
      for (i64 c = 0; c < width; c += TILE_COLUMNS) {
        const i64 columns = width - c;
        float start[TILE_COLUMNS] = {};
        if (bias) store_pack(start, load_pack<TILE_VECTORS>(bias + c, columns));
        by_vectors(columns, [&](auto vectors) ALWAYS_INLINE {
          constexpr int VECTORS = decltype(vectors)::value;
          for_each_tile<VECTORS>(std::min(BLOCK_ROWS, end - first), [&](i64 row, auto tile_rows) ALWAYS_INLINE {
            constexpr int ROWS = decltype(tile_rows)::value, N = ROWS * VECTORS;
            for (int i = 0; i < ceil_div(ROWS, TILE_ROWS); i++) {
              next_x.step();
              next_y.step();
            }
            auto sums = PACK_OF(load(start + i % VECTORS * LANES));
            const Strided a{x + (first + row) * depth, depth, 1};
            multiply_tile<ROWS, VECTORS, TILE_COLUMNS>(a, packed + c * depth, depth, sums);
            float* to = y + (first + row) * width + c;
            UNROLL for (int i = 0; i < N; i++) {
              const int v = i % VECTORS;
              store(to + i / VECTORS * width + v * LANES, sums[i], v + 1 < VECTORS ? LANES : columns - v * LANES);
            }
          });
        });
      }
    }
  });
}

// out = transpose(a) b, where a is rows x height and b is rows x width. Only b is packed, so it should be the wider.
void multiply_transposed(int threads, const float* a, const float* b, i64 rows, i64 height, i64 width, float* out,
                         i64 out_row_stride, i64 out_column_stride) {
  // A job is one panel of columns over one slice of the rows. Each slice has its own result, so there are few.
  const i64 panels = ceil_div(width, TILE_COLUMNS), slices = std::clamp<i64>(rows / 1024, 1, threads);
  std::vector<Vec> parts(slices * panels * height * TILE_VECTORS);
  parallel_for(threads, slices * panels, rows * (height + width), [=, results = parts.data()](i64, i64 job, i64 end) {
    if (job == end) return;
    Vec storage[CHUNK_ROWS * TILE_VECTORS];
    float* packed = (float*)storage;
    for (i64 slice = job / panels; slice * panels < end; slice++) {
      const i64 first_panel = std::max<i64>(job - slice * panels, 0);
      const i64 last_panel = std::min(end - slice * panels, panels);
      const i64 last = rows * (slice + 1) / slices, tiles = (last_panel - first_panel) * ceil_div(height, TILE_ROWS);
      for (i64 first = rows * slice / slices; first < last; first += CHUNK_ROWS) {
        const i64 depth = std::min(CHUNK_ROWS, last - first);
        Prefetcher next_a(a + (first + CHUNK_ROWS) * height, CHUNK_ROWS * height, tiles);
        Prefetcher next_b(b + (first + CHUNK_ROWS) * width, CHUNK_ROWS * width, tiles);
        for (i64 panel = first_panel; panel < last_panel; panel++) {
          const i64 c = panel * TILE_COLUMNS;
          pack_panel({b + first * width + c, width, 1}, depth, width - c, packed);
          Vec* result = results + (slice * panels + panel) * height * TILE_VECTORS;
          by_vectors(width - c, [&](auto vectors) ALWAYS_INLINE {
            constexpr int VECTORS = decltype(vectors)::value;
            for_each_tile<VECTORS>(height, [&](i64 row, auto tile_rows) ALWAYS_INLINE {
              constexpr int ROWS = decltype(tile_rows)::value, N = ROWS * VECTORS;
              for (int i = 0; i < ceil_div(ROWS, TILE_ROWS); i++) {
                next_a.step();
                next_b.step();
              }
              auto sums = PACK_OF(Vec{});
              multiply_tile<ROWS, VECTORS, TILE_COLUMNS>({a + first * height + row, 1, height}, packed, depth, sums);
              UNROLL for (int i = 0; i < N; i++) result[(row + i / VECTORS) * TILE_VECTORS + i % VECTORS] += sums[i];
            });
          });
        }
      }
    }
  });
  reduce_threads(parts, slices);
  for (i64 c = 0; c < width; c += TILE_COLUMNS)
    for (i64 row = 0; row < height; row++) {
      const float* from = (const float*)parts.data() + c * height + row * TILE_COLUMNS;
      for (i64 i = 0; i < std::min(TILE_COLUMNS, width - c); i++)
        out[row * out_row_stride + (c + i) * out_column_stride] = from[i];
    }
}
}  // namespace

// `weight` is outputs x inputs, and `bias` may be null.
KERNEL(pointwise_forward, i64 pixels, i64 inputs, i64 outputs, const float* x, const float* weight, const float* bias,
       float* y) {
  multiply(threads, x, pixels, inputs, {weight, 1, inputs}, outputs, bias, y);
}

KERNEL(pointwise_input_gradient, i64 pixels, i64 inputs, i64 outputs, const float* grad, const float* weight,
       float* out) {
  multiply(threads, grad, pixels, outputs, {weight, inputs, 1}, inputs, nullptr, out);
}

KERNEL(pointwise_weight_gradient, i64 pixels, i64 inputs, i64 outputs, const float* x, const float* grad, float* out) {
  if (inputs >= outputs) multiply_transposed(threads, grad, x, pixels, outputs, inputs, out, inputs, 1);
  else multiply_transposed(threads, x, grad, pixels, inputs, outputs, out, 1, inputs);
}
