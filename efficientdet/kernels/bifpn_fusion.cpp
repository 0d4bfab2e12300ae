// A BiFPN node's first half in one pass: SiLU of a weighted sum of maps, of which the last may be smaller.
#include "lanes.h"

namespace {
struct Node {
  i64 images, C, height, width, last_h, last_w;
  const void *a, *b, *last;  // b may be null
  const float* weights;
};

// torch's "nearest" rule, with its fp32 rounding.
INLINE i64 nearest(i64 place, i64 from, i64 to) { return std::min<i64>(place * ((float)from / to), from - 1); }

// Calls work(place, place in the last map, lanes left, a, b, last, their weighted sum) along one row.
template <class T, class Work>
INLINE void along_row(const Node n, i64 image, i64 row, Work work) {
  const float wa = n.weights[0], wb = n.b ? n.weights[1] : 0.f, wl = n.weights[n.b ? 2 : 1];
  for (i64 column = 0; column < n.width; column++) {
    i64 at = ((image * n.height + row) * n.width + column) * n.C;
    i64 small = (nearest(row, n.last_h, n.height) * n.last_w + nearest(column, n.last_w, n.width)) * n.C;
    for (i64 c = 0; c < n.C; c += LANES) {
      Vec a = load((const T*)n.a + at + c, n.C - c), b = n.b ? load((const T*)n.b + at + c, n.C - c) : Vec{};
      Vec last = load((const T*)n.last + image * n.last_h * n.last_w * n.C + small + c, n.C - c);
      work(at + c, small + c, n.C - c, a, b, last, a * wa + b * wb + last * wl);
    }
  }
}

template <class T>
void forward(int threads, Node n, void* y) {
  share_out(threads, n.images * n.height, n.images * n.height * n.width * n.C, [=](i64, i64 line, i64 end) {
    for (; line < end; line++)
      along_row<T>(n, line / n.height, line % n.height,
                   [=](i64 at, i64, i64 left, Vec, Vec, Vec, Vec sum) { store((T*)y + at, left, silu<T>(sum)); });
  });
}

// A job is one row of the last map, so that no two threads add to the same place.
template <class T>
void backward(int threads, Node n, const void* grad, void* grad_a, void* grad_b, void* grad_last, float* grad_weights) {
  std::vector<double> parts(threads * 3);
  const float wa = n.weights[0], wb = n.b ? n.weights[1] : 0.f, wl = n.weights[n.b ? 2 : 1];
  share_out(threads, n.images * n.last_h, n.images * n.height * n.width * n.C, [=, &parts](i64 thread, i64 job, i64 end) {
    const i64 length = n.last_w * n.C;
    std::vector<float> gathered(length);
    for (; job < end; job++) {
      i64 image = job / n.last_h, small_row = job % n.last_h;
      std::fill(gathered.begin(), gathered.end(), 0.f);
      float* into = gathered.data();
      Vec by_a{}, by_b{}, by_last{};
      for (i64 row = 0; row < n.height; row++) {
        if (nearest(row, n.last_h, n.height) != small_row) continue;
        along_row<T>(n, image, row, [&](i64 at, i64 small, i64 left, Vec a, Vec b, Vec last, Vec sum) {
          Vec g = load((const T*)grad + at, left) * silu_slope<T>(sum);
          by_a += g * a, by_b += g * b, by_last += g * last;
          store((T*)grad_a + at, left, g * wa);
          if (n.b) store((T*)grad_b + at, left, g * wb);
          float* to = into + (small - small_row * length);
          store(to, left, load(to, left) + g * wl);
        });
      }
      for (i64 at = 0; at < length; at += LANES)
        store((T*)grad_last + job * length + at, length - at, load(into + at, length - at));
      parts[thread * 3] += total(by_a), parts[thread * 3 + 1] += total(by_b), parts[thread * 3 + 2] += total(by_last);
    }
  });
  for (int at = 3; at < threads * 3; at++) parts[at % 3] += parts[at];
  grad_weights[0] = parts[0], grad_weights[1] = parts[1], grad_weights[n.b ? 2 : 1] = parts[2];
}
}  // namespace

#define NODE i64 images, i64 C, i64 height, i64 width, i64 last_h, i64 last_w, const void *a, const void *b, \
             const void *last, const float *weights

KERNEL(fusion_forward, NODE, void* y) {
  BY_TYPE(forward, {images, C, height, width, last_h, last_w, a, b, last, weights}, y);
}

KERNEL(fusion_backward, NODE, const void* grad, void* grad_a, void* grad_b, void* grad_last, float* grad_weights) {
  Node node{images, C, height, width, last_h, last_w, a, b, last, weights};
  BY_TYPE(backward, node, grad, grad_a, grad_b, grad_last, grad_weights);
}
