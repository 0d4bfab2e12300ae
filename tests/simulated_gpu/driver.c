// The two questions that torch's C++ code asks about CUDA before Python can intercept anything.
// This library is loaded first, under the name of NVIDIA's driver, so its answers replace the real ones.

int simulated_device_count = 0;  // 0 while torch is imported, so that torch does not start CUDA

// c10::cuda::device_count()
signed char device_count(void) __asm__("_ZN3c104cuda12device_countEv");
signed char device_count(void) { return simulated_device_count; }

// Autograd asks whether the device has a context.
int cuDevicePrimaryCtxGetState(int device, unsigned int *flags, int *is_active) {
    *flags = 0;
    *is_active = 1;
    return 0;
}
