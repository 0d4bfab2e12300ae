// The activations that the kernels apply in the same pass as their own work. activation.py has the same codes.
#pragma once
#include "simd.h"

enum Activation { NONE, SILU, RELU, RELU6 };

// NaN stays NaN.
template <class T, int ACT, int N>
static INLINE Pack<N> activation(const Pack<N>& z) {
  if constexpr (ACT == SILU) return silu<T>(z);
  if constexpr (ACT == RELU) return PACK_OF(z[i] < 0.f ? Vec{} : z[i]);
  if constexpr (ACT == RELU6) return PACK_OF(clamp(z[i], 0.f, 6.f));
  return z;
}

// The gradient of `z`, given that of activation(z).
template <class T, int ACT, int N>
static INLINE Pack<N> activation_backward(const Pack<N>& grad, const Pack<N>& z) {
  if constexpr (ACT == SILU) return grad * silu_derivative<T>(z);
  if constexpr (ACT == RELU) return PACK_OF(z[i] > 0.f ? grad[i] : Vec{});
  if constexpr (ACT == RELU6) return PACK_OF(z[i] > 0.f ? (z[i] < 6.f ? grad[i] : Vec{}) : Vec{});
  return grad;
}

// Calls work(Constant<act>). `act` must be one of the listed activations, which are the only ones that are compiled.
template <int... ACTS, class Work>
static INLINE void by_activation(i64 act, Work work) {
  ((act == ACTS ? work(Constant<ACTS>{}) : void()), ...);
}
