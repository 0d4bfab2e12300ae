// Squeeze-and-excite's two kinds of pass over `images` maps of `pixels` x `C`.
#include "lanes.h"

namespace {
constexpr i64 PIXELS_AT_ONCE = 16;

// out[image, c] = the sum over pixels of a, or of a * b.
template <class T>
void pooled(int threads, i64 images, i64 pixels, i64 C, const void* a, const void* b, float* out) {
  i64 runs = blocks_of(pixels, PIXELS_AT_ONCE), blocks = blocks_of(C), ahead = PIXELS_AT_ONCE * C;
  std::vector<Vec> parts(threads * images * blocks);
  share_out(threads, images * runs, images * pixels * C, [=, &parts](i64 thread, i64 job, i64 last) {
    for (; job < last; job++) {
      i64 image = job / runs, begin = image * pixels + job % runs * PIXELS_AT_ONCE;
      i64 end = std::min(begin + PIXELS_AT_ONCE, (image + 1) * pixels) * C;
      for (i64 c = 0; c < C; c += LANES) {
        Vec sum{};
        for (i64 at = begin * C + c; at < end; at += C)
          sum += load((const T*)a + at, C - c, ahead) * (b ? load((const T*)b + at, C - c, ahead) : splat(1.f));
        parts[(thread * images + image) * blocks + c / LANES] += sum;
      }
    }
  });
  for (i64 image = 0; image < images; image++)
    for (i64 c = 0; c < C; c += LANES) {
      Vec sum{};
      for (int thread = 0; thread < threads; thread++) sum += parts[(thread * images + image) * blocks + c / LANES];
      store(out + image * C + c, C - c, sum);
    }
}

// out = x * scale[image, c], plus shift[image, c] if there is one.
template <class T>
void scaled(int threads, i64 images, i64 pixels, i64 C, const void* x, const float* scale, const float* shift, void* out) {
  share_out(threads, images * pixels, images * pixels * C, [=](i64, i64 pixel, i64 end) {
    for (; pixel < end; pixel++)
      for (i64 c = 0, own = pixel / pixels * C; c < C; c += LANES) {
        Vec v = load((const T*)x + pixel * C + c, C - c) * load(scale + own + c, C - c);
        store((T*)out + pixel * C + c, C - c, shift ? v + load(shift + own + c, C - c) : v);
      }
  });
}
}  // namespace

KERNEL(gating_pool, i64 images, i64 pixels, i64 C, const void* a, const void* b, float* out) {
  BY_TYPE(pooled, images, pixels, C, a, b, out);
}

KERNEL(gating_scale, i64 images, i64 pixels, i64 C, const void* x, const float* scale, const float* shift, void* out) {
  BY_TYPE(scaled, images, pixels, C, x, scale, shift, out);
}
