// Squeeze-and-excitation's two kinds of pass over `images` maps of `pixels` x `C`.
#include "per_channel.h"

namespace {
// Calls work(thread, image, begin, end) on each thread's part of each image. The indices are within the image.
template <class Work>
INLINE void for_each_image(int threads, i64 images, i64 size, Work work) {
  const i64 steps = ceil_div(size, STEP);
  parallel_for(threads, images * steps, images * size, [=](i64 thread, i64 begin, i64 end) ALWAYS_INLINE {
    for (i64 image = begin / steps; image * steps < end; image++) {
      const i64 first = image * steps;
      work(thread, image, std::max<i64>(begin - first, 0) * STEP, std::min((end - first) * STEP, size));
    }
  });
}

// out[image, c] = the sum over pixels of a, or of a * b.
template <class T>
void pool(int threads, i64 images, i64 pixels, i64 C, const void* a, const void* b, float* out) {
  const ChannelLayout layout(C);
  const i64 size = pixels * C;
  std::vector<double> sums(threads * images * C);
  for_each_image(threads, images, size, [=, to = sums.data()](i64 thread, i64 image, i64 begin, i64 end) ALWAYS_INLINE {
    double* totals = to + (thread * images + image) * C;
    sum_by_channel<1, 1>(layout, begin, end, totals, [=](i64 at, i64, i64 count, auto add) ALWAYS_INLINE {
      Step term = load_and_prefetch((const T*)a + image * size + at, count);
      if (b) term = term * load_and_prefetch((const T*)b + image * size + at, count);
      add(0, term);
    });
  });
  reduce_threads(sums, threads);
  std::copy_n(sums.begin(), images * C, out);
}

// out = x * scale[image, c], plus shift[image, c] if there is one.
template <class T>
void rescale(int threads, i64 images, i64 pixels, i64 C, const void* x, const float* scale, const float* shift,
             void* out) {
  const ChannelLayout layout(C);
  const i64 size = pixels * C;
  const bool streaming = should_stream((T*)out, images * size) && size * sizeof(T) % CACHE_LINE == 0;
  for_each_image(threads, images, size, [=](i64, i64 image, i64 begin, i64 end) ALWAYS_INLINE {
    ChannelTables<2> tables(layout);
    float *scales = tables[0], *shifts = tables[1];
    layout.fill(scales, [=](i64 c) { return scale[image * C + c]; });
    if (shift) layout.fill(shifts, [=](i64 c) { return shift[image * C + c]; });
    layout.for_each_step(begin, end, [=](i64 at, i64 entry, i64 count) ALWAYS_INLINE {
      const Step v = load_and_prefetch((const T*)x + image * size + at, count);
      const Step result = v * load_step(scales + entry) + load_step(shifts + entry);
      store_pack((T*)out + image * size + at, result, count, streaming);
    });
  });
}
}  // namespace

KERNEL(gating_pool, i64 images, i64 pixels, i64 C, const void* a, const void* b, float* out) {
  BY_TYPE(pool, images, pixels, C, a, b, out);
}

KERNEL(gating_scale, i64 images, i64 pixels, i64 C, const void* x, const float* scale, const float* shift, void* out) {
  BY_TYPE(rescale, images, pixels, C, x, scale, shift, out);
}
