cmake_minimum_required(VERSION 3.25)
project(ckreg_fused_moe LANGUAGES CXX)

include(native/cmake/ckregConfig.cmake)
# The root project sets CKREG_PACKAGE_PREFIX to bundle this plugin.
ckreg_add_plugin(fused_moe CATALOG instances.yaml DESTINATION "${CKREG_PACKAGE_PREFIX}ckreg_fused_moe"
                 CPU_HEADER kernels/cpu.h SOURCES kernels/cpu_layer.cpp
                 CUDA_HEADER kernels/cuda.cuh CUDA_SOURCES kernels/cuda_passes.cu)
