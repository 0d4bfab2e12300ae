// BatchNorm with its activation, over `rows` pixels of `C` channels. `statistics` holds the means, then 1 / std.
#include "lanes.h"

namespace {
enum Activation { NONE, SILU, RELU };
constexpr i64 ROWS_AT_ONCE = 16;  // few enough to stay in the nearest cache, and to be summed in fp32

template <class T, int ACT>
INLINE Vec activated(Vec z) { return ACT == SILU ? silu<T>(z) : ACT == RELU ? (z < 0.f ? Vec{} : z) : z; }
template <class T, int ACT>
INLINE Vec before_activation(Vec grad, Vec z) {
  return ACT == SILU ? grad * silu_slope<T>(z) : ACT == RELU ? (z > 0.f ? grad : Vec{}) : grad;
}

template <class Work>
INLINE void by_activation(i64 act, Work work) {
  if (act == SILU) work(std::integral_constant<int, SILU>{});
  else if (act == RELU) work(std::integral_constant<int, RELU>{});
  else work(std::integral_constant<int, NONE>{});
}

struct Affine {
  Vec mean, scale, bias;
  INLINE Affine(const float* statistics, const float* weight, const float* shift, i64 C, i64 c)
      : mean(load(statistics + c, C - c)),
        scale(load(statistics + C + c, C - c) * load(weight + c, C - c)),
        bias(load(shift + c, C - c)) {}
  INLINE Vec operator()(Vec x) const { return (x - mean) * scale + bias; }
};

// Calls work(thread, c, begin, end, ahead) for each block of channels and run of elements begin, begin + C, ... below
// end. The next run is `ahead` further on.
template <class Work>
INLINE void each_block(int threads, i64 rows, i64 C, Work work) {
  share_out(threads, rows, rows * C, [&](i64 thread, i64 begin, i64 end) {
    for (i64 row = begin; row < end; row += ROWS_AT_ONCE)
      for (i64 c = 0; c < C; c += LANES)
        work(thread, c, row * C + c, std::min(row + ROWS_AT_ONCE, end) * C, ROWS_AT_ONCE * C);
  });
}

// Two sums a channel, kept apart for each thread.
struct Sums {
  typedef double Wide __attribute__((vector_size(128)));
  i64 blocks;
  std::vector<Wide> parts;
  Sums(int threads, i64 C) : blocks(blocks_of(C)), parts(threads * blocks * 2) {}
  INLINE void add(i64 thread, i64 c, Vec a, Vec b) {
    Wide* to = &parts[(thread * blocks + c / LANES) * 2];
    to[0] += __builtin_convertvector(a, Wide), to[1] += __builtin_convertvector(b, Wide);
  }
  double of(int which, i64 c) const {
    double sum = 0;
    for (size_t at = c / LANES * 2 + which; at < parts.size(); at += blocks * 2) sum += parts[at][c % LANES];
    return sum;
  }
};

template <class T>
void moments(int threads, const void* input, i64 rows, i64 C, double* out) {
  auto x = (const T*)input;
  Sums sums(threads, C);
  each_block(threads, rows, C, [&](i64 thread, i64 c, i64 begin, i64 end, i64 ahead) {
    Vec pivot = load(x + c, C - c), sum{}, squares{};  // measuring from the first pixel avoids cancellation
    for (i64 at = begin; at < end; at += C) {
      Vec v = load(x + at, C - c, ahead) - pivot;
      sum += v, squares += v * v;
    }
    sums.add(thread, c, sum, squares);
  });
  for (i64 c = 0; c < C; c++) {
    double pivot = load(x + c, 1)[0], sum = sums.of(0, c);
    out[c] = sum + rows * pivot;
    out[C + c] = sums.of(1, c) + 2 * pivot * sum + rows * pivot * pivot;
  }
}

template <class T>
void normalise(int threads, const void* x, void* y, i64 rows, i64 C, const float* statistics, const float* weight,
               const float* bias, i64 act) {
  by_activation(act, [&](auto ACT) {
    each_block(threads, rows, C, [=](i64, i64 c, i64 begin, i64 end, i64 ahead) {
      Affine affine(statistics, weight, bias, C, c);
      for (i64 at = begin; at < end; at += C)
        store((T*)y + at, C - c, activated<T, ACT>(affine(load((const T*)x + at, C - c, ahead))), ahead);
    });
  });
}

template <class T>
void gradient_sums(int threads, const void* x, const void* grad, i64 rows, i64 C, const float* statistics,
                   const float* weight, const float* bias, i64 act, float* out) {
  Sums sums(threads, C);
  by_activation(act, [&](auto ACT) {
    each_block(threads, rows, C, [=, &sums](i64 thread, i64 c, i64 begin, i64 end, i64 ahead) {
      Affine affine(statistics, weight, bias, C, c);
      Vec sum{}, products{};
      for (i64 at = begin; at < end; at += C) {
        Vec v = load((const T*)x + at, C - c, ahead);
        Vec g = before_activation<T, ACT>(load((const T*)grad + at, C - c, ahead), affine(v));
        sum += g, products += g * (v - affine.mean);
      }
      sums.add(thread, c, sum, products);
    });
  });
  for (i64 c = 0; c < C; c++) out[c] = sums.of(0, c), out[C + c] = sums.of(1, c) * statistics[C + c];
}

template <class T>
void input_gradient(int threads, const void* x, const void* grad, i64 rows, i64 C, const float* statistics,
                    const float* weight, const float* bias, i64 act, const float* sums, i64 values, void* out) {
  float share = values ? 1.f / values : 0.f;  // running statistics do not depend on the input
  by_activation(act, [&](auto ACT) {
    each_block(threads, rows, C, [=](i64, i64 c, i64 begin, i64 end, i64 ahead) {
      Affine affine(statistics, weight, bias, C, c);
      Vec mean_grad = load(sums + c, C - c) * share;
      Vec slope = load(sums + C + c, C - c) * load(statistics + C + c, C - c) * share;
      for (i64 at = begin; at < end; at += C) {
        Vec v = load((const T*)x + at, C - c, ahead);
        Vec g = before_activation<T, ACT>(load((const T*)grad + at, C - c, ahead), affine(v));
        store((T*)out + at, C - c, (g - mean_grad - (v - affine.mean) * slope) * affine.scale, ahead);
      }
    });
  });
}
}  // namespace

KERNEL(norm_moments, const void* x, i64 rows, i64 C, double* sums) { BY_TYPE(moments, x, rows, C, sums); }

// Uses `sums` over `values` pixels, and updates the running statistics; without `sums`, uses the running statistics.
KERNEL(norm_forward, const void* x, i64 rows, i64 C, float* statistics, const float* weight, const float* bias, i64 act,
       const double* sums, i64 values, float* running_mean, float* running_var, double momentum, double eps, void* y) {
  for (i64 c = 0; c < C; c++) {
    double mean = sums ? sums[c] / values : running_mean[c];
    double variance = sums ? std::max(sums[C + c] / values - mean * mean, 0.0) : running_var[c];
    statistics[c] = mean, statistics[C + c] = 1 / std::sqrt(variance + eps);
    if (sums && momentum > 0) {
      running_mean[c] += momentum * (mean - running_mean[c]);
      running_var[c] += momentum * (variance * values / (values - 1) - running_var[c]);
    }
  }
  BY_TYPE(normalise, x, y, rows, C, statistics, weight, bias, act);
}

KERNEL(norm_gradient_sums, const void* x, i64 rows, i64 C, const float* statistics, const float* weight,
       const float* bias, i64 act, const void* grad, float* sums) {
  BY_TYPE(gradient_sums, x, grad, rows, C, statistics, weight, bias, act, sums);
}

KERNEL(norm_input_gradient, const void* x, i64 rows, i64 C, const float* statistics, const float* weight,
       const float* bias, i64 act, const void* grad, const float* sums, i64 values, void* out) {
  BY_TYPE(input_gradient, x, grad, rows, C, statistics, weight, bias, act, sums, values, out);
}
