// A BiFPN node's first half in one pass: the activation of a weighted sum of maps, of which the last may be smaller.
#include "activation.h"

namespace {
constexpr int N = 2;
constexpr i64 STEP = N * LANES;

struct Node {
  i64 images, C, height, width, last_h, last_w;
  const void *a, *b, *last;  // b may be null
  float weight_a, weight_b, weight_last;
};

// torch's "nearest" rule, with its fp32 rounding.
INLINE i64 nearest(i64 index, i64 from, i64 to) { return std::min<i64>(index * ((float)from / to), from - 1); }

struct Inputs {
  Pack<N> a, b, last, weighted_sum;
};

// Calls work(index, index within the last map's row, count, inputs) along one row.
template <class T, class Work>
INLINE void along_row(const Node n, i64 image, i64 row, Work work) {
  const T* last_row = (const T*)n.last + (image * n.last_h + nearest(row, n.last_h, n.height)) * n.last_w * n.C;
  for (i64 column = 0; column < n.width; column++) {
    const i64 pixel = ((image * n.height + row) * n.width + column) * n.C;
    const i64 last_pixel = nearest(column, n.last_w, n.width) * n.C;
    auto step = [&](i64 c, i64 count) ALWAYS_INLINE {
      Inputs in;
      in.a = load_pack<N>((const T*)n.a + pixel + c, count);
      in.b = n.b ? load_pack<N>((const T*)n.b + pixel + c, count) : PACK_OF(Vec{});
      in.last = load_pack<N>(last_row + last_pixel + c, count);
      in.weighted_sum = in.a * n.weight_a + in.b * n.weight_b + in.last * n.weight_last;
      work(pixel + c, last_pixel + c, count, in);
    };
    i64 c = 0;
    for (; c + STEP <= n.C; c += STEP) step(c, STEP);
    if (c < n.C) step(c, n.C - c);
  }
}

template <class T, int ACT>
void forward(int threads, Node n, void* y) {
  parallel_for(threads, n.images * n.height, n.images * n.height * n.width * n.C, [=](i64, i64 line, i64 end) {
    for (; line < end; line++)
      along_row<T>(n, line / n.height, line % n.height, [=](i64 at, i64, i64 count, const Inputs& in) ALWAYS_INLINE {
        store_pack((T*)y + at, activation<T, ACT>(in.weighted_sum), count);
      });
  });
}

// A job is one row of the last map, so that no two threads add to the same value.
template <class T, int ACT>
void backward(int threads, Node n, const void* grad, void* grad_a, void* grad_b, void* grad_last, float* grad_weights) {
  std::vector<double> parts(threads * 3);
  const i64 values = n.images * n.height * n.width * n.C, length = n.last_w * n.C;
  parallel_for(threads, n.images * n.last_h, values, [=, &parts](i64 thread, i64 job, i64 end) {
    std::vector<float> storage(length);
    float* last_row = storage.data();  // the gradient of the last map's row, in fp32
    for (; job < end; job++) {
      std::fill_n(last_row, length, 0.f);
      Vec sum_a{}, sum_b{}, sum_last{};
      for (i64 row = 0; row < n.height; row++) {
        if (nearest(row, n.last_h, n.height) != job % n.last_h) continue;
        along_row<T>(n, job / n.last_h, row, [&](i64 at, i64 last_at, i64 count, const Inputs& in) ALWAYS_INLINE {
          const auto g = activation_backward<T, ACT>(load_pack<N>((const T*)grad + at, count), in.weighted_sum);
          UNROLL for (int i = 0; i < N; i++) {
            sum_a += g[i] * in.a[i];
            sum_b += g[i] * in.b[i];
            sum_last += g[i] * in.last[i];
          }
          store_pack((T*)grad_a + at, g * n.weight_a, count);
          if (n.b) store_pack((T*)grad_b + at, g * n.weight_b, count);
          store_pack(last_row + last_at, load_pack<N>(last_row + last_at, count) + g * n.weight_last, count);
        });
      }
      for (i64 at = 0; at < length; at += LANES)
        store((T*)grad_last + job * length + at, load(last_row + at, length - at), length - at);
      parts[thread * 3] += horizontal_sum(sum_a);
      parts[thread * 3 + 1] += horizontal_sum(sum_b);
      parts[thread * 3 + 2] += horizontal_sum(sum_last);
    }
  });
  reduce_threads(parts, threads);
  grad_weights[0] = parts[0];
  grad_weights[1] = parts[1];
  grad_weights[n.b ? 2 : 1] = parts[2];
}
}  // namespace

#define NODE_PARAMETERS \
  i64 images, i64 C, i64 height, i64 width, i64 last_h, i64 last_w, const void *a, const void *b, const void *last, \
      const float *weights, i64 act
#define NODE \
  Node { images, C, height, width, last_h, last_w, a, b, last, weights[0], b ? weights[1] : 0.f, weights[b ? 2 : 1] }

KERNEL(fusion_forward, NODE_PARAMETERS, void* y) {
  by_activation<SILU, RELU6>(act, [&](auto ACT) {
    (is_bf16 ? forward<bf16, ACT()> : forward<float, ACT()>)(threads, NODE, y);
  });
}

KERNEL(fusion_backward, NODE_PARAMETERS, const void* grad, void* grad_a, void* grad_b, void* grad_last,
       float* grad_weights) {
  by_activation<SILU, RELU6>(act, [&](auto ACT) {
    const auto run = is_bf16 ? backward<bf16, ACT()> : backward<float, ACT()>;
    run(threads, NODE, grad, grad_a, grad_b, grad_last, grad_weights);
  });
}
