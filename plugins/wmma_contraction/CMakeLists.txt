cmake_minimum_required(VERSION 3.25)
project(ckreg_wmma_contraction LANGUAGES CXX)

include(native/cmake/ckregConfig.cmake)
# The root project sets CKREG_PACKAGE_PREFIX to bundle this plugin.
ckreg_add_plugin(wmma_contraction CATALOG instances.yaml DESTINATION "${CKREG_PACKAGE_PREFIX}ckreg_wmma_contraction"
                 CPU_HEADER kernels/cpu.h CUDA_HEADER kernels/cuda.cuh
                 SOURCES kernels/cpu_direct.cpp kernels/cpu_direct_nest.cpp kernels/cpu_direct_route.cpp
                         kernels/cpu_direct_shape.cpp kernels/cpu_direct_tiling.cpp)
