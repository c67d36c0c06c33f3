// Hopper's warpgroup matrix instruction: 64 columns of E by kWidth rows by 32 bytes of K.
#pragma once

#include "ckreg/cuda/elements.cuh"
#include "ckreg/cuda/shared_tile.cuh"

namespace ckreg::cuda {

constexpr int kWarpgroup = 128, kWidthGranule = 32, kLeastWidth = 16;

// Describes the `slice`th 32 bytes of K of a tile in shared memory.
template <bool kTransposed>
CKREG_DEVICE uint64_t describe(uint32_t tile, int slice) {
  constexpr uint64_t kSwizzle128 = 1, kEightLines = 8 * kLineBytes;
  const uint32_t start = (tile & 0x3ffff) / 16 + slice * (kTransposed ? kLineBytes : 2);
  return kSwizzle128 << 62 | kEightLines / 16 << 32 | (start + (uint32_t(kBoxBytes / 16) << 16));
}

CKREG_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
CKREG_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
CKREG_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of the sums across a wait.
template <int kBlocks, int kSize>
CKREG_DEVICE void pin(float (&sums)[kBlocks][kSize]) {
#pragma unroll
  for (int i = 0; i < kBlocks * kSize; ++i)
    asm volatile("" : "+f"(sums[i / kSize][i % kSize])::"memory");
}
template <int kBlocks, int kSize>
CKREG_DEVICE void pin(int32_t (&sums)[kBlocks][kSize]) {
#pragma unroll
  for (int i = 0; i < kBlocks * kSize; ++i)
    asm volatile("" : "+r"(sums[i / kSize][i % kSize])::"memory");
}

// Registers can be indexed only by constants. This finds one by halving the range.
template <int kBegin, int kEnd, class Visit>
CKREG_DEVICE void visit_constant(int value, Visit visit) {
  constexpr int kMiddle = (kBegin + kEnd) / 2;
  if constexpr (kBegin == kMiddle) {
    visit(std::integral_constant<int, kBegin>());
    asm volatile("" ::"n"(kBegin));  // or the branches would be merged into one that selects
  } else if (value < kMiddle) {
    visit_constant<kBegin, kMiddle>(value, visit);
  } else {
    visit_constant<kMiddle, kEnd>(value, visit);
  }
}

// The columns come from shared memory or from registers. An instruction names each of its sums,
// which only the preprocessor can spell out.
template <int kWidth>
struct Wgmma;

// clang-format off
#define CKREG_SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define CKREG_SUMS_32 CKREG_SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define CKREG_SUMS_48 CKREG_SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define CKREG_SUMS_64 CKREG_SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define CKREG_SUMS_80 CKREG_SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define CKREG_SUMS_96 CKREG_SUMS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define CKREG_SUMS_112 CKREG_SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define CKREG_SUMS_128 CKREG_SUMS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define CKREG_SUMS_144 CKREG_SUMS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define CKREG_SUMS_160 CKREG_SUMS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define CKREG_SUMS_176 CKREG_SUMS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define CKREG_SUMS_192 CKREG_SUMS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define CKREG_SUMS_208 CKREG_SUMS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define CKREG_SUMS_224 CKREG_SUMS_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define CKREG_SUMS_240 CKREG_SUMS_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define CKREG_SUMS_256 CKREG_SUMS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define CKREG_BIND_4(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3])
#define CKREG_BIND_8(c, i) CKREG_BIND_4(c, i), CKREG_BIND_4(c, i + 4)
#define CKREG_BIND_16(c) CKREG_BIND_8(c, 0)
#define CKREG_BIND_32(c) CKREG_BIND_16(c), CKREG_BIND_8(c, 8)
#define CKREG_BIND_48(c) CKREG_BIND_32(c), CKREG_BIND_8(c, 16)
#define CKREG_BIND_64(c) CKREG_BIND_48(c), CKREG_BIND_8(c, 24)
#define CKREG_BIND_80(c) CKREG_BIND_64(c), CKREG_BIND_8(c, 32)
#define CKREG_BIND_96(c) CKREG_BIND_80(c), CKREG_BIND_8(c, 40)
#define CKREG_BIND_112(c) CKREG_BIND_96(c), CKREG_BIND_8(c, 48)
#define CKREG_BIND_128(c) CKREG_BIND_112(c), CKREG_BIND_8(c, 56)
#define CKREG_BIND_144(c) CKREG_BIND_128(c), CKREG_BIND_8(c, 64)
#define CKREG_BIND_160(c) CKREG_BIND_144(c), CKREG_BIND_8(c, 72)
#define CKREG_BIND_176(c) CKREG_BIND_160(c), CKREG_BIND_8(c, 80)
#define CKREG_BIND_192(c) CKREG_BIND_176(c), CKREG_BIND_8(c, 88)
#define CKREG_BIND_208(c) CKREG_BIND_192(c), CKREG_BIND_8(c, 96)
#define CKREG_BIND_224(c) CKREG_BIND_208(c), CKREG_BIND_8(c, 104)
#define CKREG_BIND_240(c) CKREG_BIND_224(c), CKREG_BIND_8(c, 112)
#define CKREG_BIND_256(c) CKREG_BIND_240(c), CKREG_BIND_8(c, 120)

#define CKREG_WGMMA_TYPED(type, width, operands, ...)                                           \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type              \
               " {" CKREG_SUMS_##width "}, " operands ";" : CKREG_BIND_##width("+f") : __VA_ARGS__)
#define CKREG_WGMMA_ANY(...)                                                                    \
  if constexpr (std::is_same_v<T, Half>) CKREG_WGMMA_TYPED("f16", __VA_ARGS__);                 \
  else CKREG_WGMMA_TYPED("bf16", __VA_ARGS__)

// The numbers after the width are those of the operands that follow the sums.
#define CKREG_WGMMA(width, i0, i1, i2, i3, i4, i5)                                              \
  template <>                                                                                   \
  struct Wgmma<width> {                                                                         \
    template <class T, bool kRowsTransposed, bool kColumnsTransposed>                           \
    static CKREG_DEVICE void add(float* d, uint64_t rows, uint64_t columns) {                   \
      CKREG_WGMMA_ANY(width, "%" #i0 ", %" #i1 ", 1, 1, 1, %" #i2 ", %" #i3, "l"(columns),      \
                      "l"(rows), "n"(int(kColumnsTransposed)), "n"(int(kRowsTransposed)));      \
    }                                                                                           \
    template <class T, bool kRowsTransposed, bool kColumnsTransposed>                           \
    static CKREG_DEVICE void add(int32_t* d, uint64_t rows, uint64_t columns) {                 \
      static_assert(!kRowsTransposed && !kColumnsTransposed);                                   \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k32.s32.s8.s8"                   \
                   " {" CKREG_SUMS_##width "}, %" #i0 ", %" #i1 ", 1;"                          \
                   : CKREG_BIND_##width("+r") : "l"(columns), "l"(rows));                       \
    }                                                                                           \
    template <bool kAdds>                                                                       \
    static CKREG_DEVICE void multiply_fp8(float* d, uint64_t rows, uint64_t columns) {          \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k32.f32.e4m3.e4m3"               \
                   " {" CKREG_SUMS_##width "}, %" #i0 ", %" #i1 ", %" #i2 ", 1, 1;"             \
                   : CKREG_BIND_##width("+f") : "l"(columns), "l"(rows), "n"(int(kAdds)));      \
    }                                                                                           \
    template <class T, bool kRowsTransposed>                                                    \
    static CKREG_DEVICE void add(float* d, uint64_t rows, const uint32_t (&columns)[4]) {       \
      CKREG_WGMMA_ANY(width, "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", 1, 1, 1, %" #i5, \
                      "r"(columns[0]), "r"(columns[1]), "r"(columns[2]), "r"(columns[3]),       \
                      "l"(rows), "n"(int(kRowsTransposed)));                                    \
    }                                                                                           \
  };
CKREG_WGMMA(16, 8, 9, 10, 11, 12, 13)
CKREG_WGMMA(32, 16, 17, 18, 19, 20, 21)
CKREG_WGMMA(48, 24, 25, 26, 27, 28, 29)
CKREG_WGMMA(64, 32, 33, 34, 35, 36, 37)
CKREG_WGMMA(80, 40, 41, 42, 43, 44, 45)
CKREG_WGMMA(96, 48, 49, 50, 51, 52, 53)
CKREG_WGMMA(112, 56, 57, 58, 59, 60, 61)
CKREG_WGMMA(128, 64, 65, 66, 67, 68, 69)
CKREG_WGMMA(144, 72, 73, 74, 75, 76, 77)
CKREG_WGMMA(160, 80, 81, 82, 83, 84, 85)
CKREG_WGMMA(176, 88, 89, 90, 91, 92, 93)
CKREG_WGMMA(192, 96, 97, 98, 99, 100, 101)
CKREG_WGMMA(208, 104, 105, 106, 107, 108, 109)
CKREG_WGMMA(224, 112, 113, 114, 115, 116, 117)
CKREG_WGMMA(240, 120, 121, 122, 123, 124, 125)
CKREG_WGMMA(256, 128, 129, 130, 131, 132, 133)
// clang-format on

// Starts one step of K for each block of 64 columns, as one committed group.
template <class T, int kWidth, bool kATransposed, bool kBTransposed, int kSlices = 4, int kBlocks,
          int kSize>
CKREG_DEVICE void start_step(Accumulator<T> (&sums)[kBlocks][kSize], uint32_t a, uint32_t b) {
  wgmma_begin();
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice)
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      Wgmma<kWidth>::template add<T, kATransposed, kBTransposed>(
          sums[block], describe<kATransposed>(a, slice),
          describe<kBTransposed>(b + block * kBoxBytes, slice));
  wgmma_commit();
}

// Layouts are part of the instruction, so each pair of them gets its own code.
template <class Visit>
CKREG_DEVICE void visit_layouts(bool a_transposed, bool b_transposed, Visit visit) {
  constexpr std::true_type yes;
  constexpr std::false_type no;
  if (a_transposed) {
    b_transposed ? visit(yes, yes) : visit(yes, no);
  } else {
    b_transposed ? visit(no, yes) : visit(no, no);
  }
}

// Two warpgroups share a tile by its columns. It stands in for WarpMultiplier on Hopper.
template <class T, int kTileM, int kTileN>
struct WarpgroupMultiplier {
  static constexpr int kBlocks = kTileN / (2 * kBoxRows), kRows = kTileM;

  float sums[kBlocks][kRows / 2] = {};

  static CKREG_DEVICE int first_row() { return 0; }
  static CKREG_DEVICE int first_column(int block) {
    return (threadIdx.x / kWarpgroup * kBlocks + block) * kBoxRows + threadIdx.x / 32 % 4 * 16;
  }
  static CKREG_DEVICE void publish_writes() { publish_to_async_proxy(); }

  CKREG_DEVICE void multiply(const char* a, bool a_transposed, const char* b, bool b_transposed) {
    const uint32_t own = shared_address(b) + threadIdx.x / kWarpgroup * kBlocks * kBoxBytes;
    pin(sums);
    visit_layouts(a_transposed, b_transposed, [&](auto a_layout, auto b_layout) {
      start_step<T, kRows, a_layout, b_layout>(sums, shared_address(a), own);
      wgmma_wait<0>();
    });
    pin(sums);
  }
};

}  // namespace ckreg::cuda
