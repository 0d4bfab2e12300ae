// Passes over a channels-last map in memory order, whatever its number of channels. Per-channel values are repeated in
// a short table, so a vector may span two pixels and only the map's very end needs a mask.
#pragma once
#include <numeric>

#include "simd.h"

constexpr int STEP_VECTORS = 4;
constexpr i64 STEP = STEP_VECTORS * LANES;  // values per iteration
constexpr i64 PREFETCH_BYTES = 2048;
using Step = Pack<STEP_VECTORS>;

template <class T>
static INLINE Step load_step(const T* from, i64 count = STEP) { return load_pack<STEP_VECTORS>(from, count); }

// The same for a map, which comes from main memory.
template <class T>
static INLINE Step load_and_prefetch(const T* from, i64 count) {
  prefetch<STEP>(from + PREFETCH_BYTES / sizeof(T));
  return load_step(from, count);
}

// Entry i of a table belongs to channel i % C.
struct ChannelLayout {
  i64 C, period, table_size;

  // The period is long enough that an accumulator's store has finished before its next load.
  explicit ChannelLayout(i64 channels) : C(channels), period(ceil_div(4 * STEP, C) * C) {
    table_size = (ceil_div(period, STEP) + 1) * STEP;
  }

  template <class Value>
  INLINE void fill(float* table, Value value_of) const {
    for (i64 c = 0; c < C; c++) table[c] = value_of(c);
    for (i64 i = C; i < table_size; i += C) std::copy_n(table, std::min(C, table_size - i), table + i);
  }

  // Calls work(index in the map, index in a table, count) for [begin, end). The count is STEP, except at the end.
  template <class Work>
  INLINE void for_each_step(i64 begin, i64 end, Work work) const {
    const i64 wrap = period;
    i64 at = begin, entry = begin % wrap;
    for (; at + STEP <= end; at += STEP) {
      work(at, entry, STEP);
      entry += STEP;
      if (entry >= wrap) entry -= wrap;
    }
    if (at < end) work(at, entry, end - at);
  }
};

// COUNT tables, each aligned to a vector.
template <int COUNT>
class ChannelTables {
  std::vector<Vec> storage;

 public:
  explicit ChannelTables(ChannelLayout layout) : storage(COUNT * layout.table_size / LANES) {}
  float* operator[](int which) { return (float*)&storage[which * storage.size() / COUNT]; }
};

// Adds COUNT sums per channel over [begin, end) to totals[which * C + c]. terms(index in the map, index in a table,
// count, add) calls add(which, values) for each sum. The values must be zero past the count.
// Where the terms are cheap, storing the accumulators is the bottleneck, and reading several PARTS of the range side by
// side shares that cost.
template <int COUNT, int PARTS, class Terms>
static INLINE void sum_by_channel(ChannelLayout layout, i64 begin, i64 end, double* totals, Terms terms) {
  const i64 size = layout.table_size, chunk = ceil_div(64 * layout.period, STEP) * STEP;  // short enough for fp32
  ChannelTables<COUNT> tables(layout);
  float* partial = tables[0];
  std::vector<double> sums(COUNT * size);
  auto accumulate = [&](auto parts, i64 first, i64 length) ALWAYS_INLINE {
    for (const i64 last = first + length; first < last; first += chunk) {
      layout.for_each_step(first, std::min(first + chunk, last), [=](i64 at, i64 entry, i64 count) ALWAYS_INLINE {
        Step step_sums[COUNT];
        UNROLL for (int part = 0; part < decltype(parts)::value; part++)
          terms(at + part * length, entry, count, [&](int which, const Step& values) ALWAYS_INLINE {
            step_sums[which] = values + (part ? step_sums[which] : load_step(partial + which * size + entry));
          });
        UNROLL for (int which = 0; which < COUNT; which++) store_pack(partial + which * size + entry, step_sums[which]);
      });
      for (i64 i = 0; i < COUNT * size; i++) sums[i] += std::exchange(partial[i], 0.f);
    }
  };
  if constexpr (PARTS > 1) {
    const i64 unit = std::lcm(layout.C, STEP), length = (end - begin) / PARTS / unit * unit;
    accumulate(Constant<PARTS>{}, begin, length);
    begin += PARTS * length;
  }
  accumulate(Constant<1>{}, begin, end - begin);
  for (int which = 0; which < COUNT; which++)
    for (i64 first = 0; first < size; first += layout.C)
      for (i64 c = 0; c < std::min(layout.C, size - first); c++)
        totals[which * layout.C + c] += sums[which * size + first + c];
}

// Calls work(thread, begin, end) on parts of [0, count) that begin at multiples of STEP.
template <class Work>
static INLINE void parallel_steps(int threads, i64 count, Work work) {
  parallel_for(threads, ceil_div(count, STEP), count, [=](i64 thread, i64 begin, i64 end) ALWAYS_INLINE {
    work(thread, begin * STEP, std::min(end * STEP, count));
  });
}
