// BatchNorm with its activation, over `rows` pixels of `C` channels. `statistics` holds the means, then 1 / std.
#include "activation.h"
#include "per_channel.h"

namespace {
constexpr int N = STEP_VECTORS;

// (x - mean) * scale + bias, from the first three of `tables`.
struct Affine {
  float *mean, *scale, *bias;

  template <class Tables>
  Affine(ChannelLayout layout, Tables& tables, const float* statistics, const float* weight, const float* shift)
      : mean(tables[0]), scale(tables[1]), bias(tables[2]) {
    layout.fill(mean, [=](i64 c) { return statistics[c]; });
    layout.fill(scale, [=](i64 c) { return statistics[layout.C + c] * weight[c]; });
    layout.fill(bias, [=](i64 c) { return shift[c]; });
  }
  INLINE Step center(const Step& x, i64 entry) const { return x - load_step(mean + entry); }
  INLINE Step apply(const Step& centered, i64 entry) const {
    return centered * load_step(scale + entry) + load_step(bias + entry);
  }
};

// Two sums per channel, as 2 x C.
template <int PARTS, class Terms>
std::vector<double> channel_sums(int threads, i64 rows, ChannelLayout layout, Terms terms) {
  std::vector<double> sums(threads * 2 * layout.C);
  parallel_steps(threads, rows * layout.C, [=, to = sums.data()](i64 thread, i64 begin, i64 end) ALWAYS_INLINE {
    sum_by_channel<2, PARTS>(layout, begin, end, to + thread * 2 * layout.C, terms);
  });
  reduce_threads(sums, threads);
  return sums;
}

// Stores result(index in the map, index in a table, count) throughout `out`.
template <class T, class Result>
void transform(int threads, i64 rows, ChannelLayout layout, T* out, Result result) {
  const bool streaming = should_stream(out, rows * layout.C);
  parallel_steps(threads, rows * layout.C, [=](i64, i64 begin, i64 end) ALWAYS_INLINE {
    layout.for_each_step(begin, end, [=](i64 at, i64 entry, i64 count) ALWAYS_INLINE {
      store_pack(out + at, result(at, entry, count), count, streaming);
    });
  });
}

template <class T>
void moments(int threads, const void* input, i64 rows, i64 C, double* out) {
  const T* x = (const T*)input;
  const ChannelLayout layout(C);
  ChannelTables<1> tables(layout);
  float* pivots = tables[0];  // measuring from the first pixel avoids cancellation
  for (i64 c = 0; c < C; c += LANES) store(pivots + c, load(x + c, C - c));
  layout.fill(pivots, [=](i64 c) { return pivots[c]; });
  const auto sums = channel_sums<4>(threads, rows, layout, [=](i64 at, i64 entry, i64 count, auto add) ALWAYS_INLINE {
    const Step difference = load_and_prefetch(x + at, count) - load_step(pivots + entry, count);
    add(0, difference);
    add(1, difference * difference);
  });
  for (i64 c = 0; c < C; c++) {
    const double pivot = pivots[c];
    out[c] = sums[c] + rows * pivot;
    out[C + c] = sums[C + c] + 2 * pivot * sums[c] + rows * pivot * pivot;
  }
}

template <class T>
void normalize(int threads, const void* x, void* y, i64 rows, i64 C, const float* statistics, const float* weight,
               const float* bias, i64 act) {
  const ChannelLayout layout(C);
  ChannelTables<3> tables(layout);
  const Affine affine(layout, tables, statistics, weight, bias);
  by_activation<NONE, SILU, RELU, RELU6>(act, [&](auto act_constant) {
    constexpr int ACT = decltype(act_constant)::value;
    transform(threads, rows, layout, (T*)y, [=](i64 at, i64 entry, i64 count) ALWAYS_INLINE {
      const Step centered = affine.center(load_and_prefetch((const T*)x + at, count), entry);
      return activation<T, ACT>(affine.apply(centered, entry));
    });
  });
}

template <class T>
void gradient_sums(int threads, const void* x, const void* grad, i64 rows, i64 C, const float* statistics,
                   const float* weight, const float* bias, i64 act, float* out) {
  const ChannelLayout layout(C);
  ChannelTables<3> tables(layout);
  const Affine affine(layout, tables, statistics, weight, bias);
  std::vector<double> sums;
  by_activation<NONE, SILU, RELU, RELU6>(act, [&](auto act_constant) {
    constexpr int ACT = decltype(act_constant)::value;
    sums = channel_sums<1>(threads, rows, layout, [=](i64 at, i64 entry, i64 count, auto add) ALWAYS_INLINE {
      const Step centered = affine.center(load_and_prefetch((const T*)x + at, count), entry);
      const Step grad_y = load_and_prefetch((const T*)grad + at, count);
      const Step grad_z = activation_backward<T, ACT>(grad_y, affine.apply(centered, entry));
      add(0, grad_z);
      add(1, grad_z * centered);
    });
  });
  for (i64 c = 0; c < C; c++) {
    out[c] = sums[c];
    out[C + c] = sums[C + c] * statistics[C + c];
  }
}

template <class T>
void input_gradient(int threads, const void* x, const void* grad, i64 rows, i64 C, const float* statistics,
                    const float* weight, const float* bias, i64 act, const float* sums, i64 values, void* out) {
  const float per_value = values ? 1.f / values : 0.f;  // running statistics do not depend on the input
  const ChannelLayout layout(C);
  ChannelTables<5> tables(layout);
  const Affine affine(layout, tables, statistics, weight, bias);
  float *mean_grad = tables[3], *slope = tables[4];
  layout.fill(mean_grad, [=](i64 c) { return sums[c] * per_value; });
  layout.fill(slope, [=](i64 c) { return sums[C + c] * statistics[C + c] * per_value; });
  by_activation<NONE, SILU, RELU, RELU6>(act, [&](auto act_constant) {
    constexpr int ACT = decltype(act_constant)::value;
    transform(threads, rows, layout, (T*)out, [=](i64 at, i64 entry, i64 count) ALWAYS_INLINE {
      const Step centered = affine.center(load_and_prefetch((const T*)x + at, count), entry);
      const Step grad_y = load_and_prefetch((const T*)grad + at, count);
      const Step grad_z = activation_backward<T, ACT>(grad_y, affine.apply(centered, entry));
      const Step through_statistics = centered * load_step(slope + entry) + load_step(mean_grad + entry);
      return (grad_z - through_statistics) * load_step(affine.scale + entry);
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
    statistics[c] = mean;
    statistics[C + c] = 1 / std::sqrt(variance + eps);
    if (sums && momentum > 0) {
      running_mean[c] += momentum * (mean - running_mean[c]);
      running_var[c] += momentum * (variance * values / (values - 1) - running_var[c]);
    }
  }
  BY_TYPE(normalize, x, y, rows, C, statistics, weight, bias, act);
}

KERNEL(norm_gradient_sums, const void* x, i64 rows, i64 C, const float* statistics, const float* weight,
       const float* bias, i64 act, const void* grad, float* sums) {
  BY_TYPE(gradient_sums, x, grad, rows, C, statistics, weight, bias, act, sums);
}

KERNEL(norm_input_gradient, const void* x, i64 rows, i64 C, const float* statistics, const float* weight,
       const float* bias, i64 act, const void* grad, const float* sums, i64 values, void* out) {
  BY_TYPE(input_gradient, x, grad, rows, C, statistics, weight, bias, act, sums, values, out);
}
