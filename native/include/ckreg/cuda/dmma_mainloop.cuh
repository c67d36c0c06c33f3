// The DMMA core's mainloop. float32 is widened on its way to the registers, so its products are
// exact and its sums are those of float64.
#pragma once

#include "ckreg/cuda/dmma_work_tile.cuh"

namespace ckreg::cuda {

// The compiler puts a conversion off until its use, unless it is `early`. Conversions are slow, so
// the mainloop spreads them over both of its halves.
template <class T>
CKREG_DEVICE double load_widened(uint32_t address, bool early) {
  double wide;
  if constexpr (sizeof(T) == 8) {
    asm volatile("ld.shared.f64 %0, [%1];" : "=d"(wide) : "r"(address));
  } else {
    float value;
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address));
    if (!early) return value;
    asm volatile("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
  }
  return wide;
}

template <class Shape>
struct DmmaStage {
  char a[Shape::kSide / kBand][Shape::kBandBytes], b[Shape::kSide / kBand][Shape::kBandBytes];
};

// A consumer warp's part of a tile. Each of the four tensor cores serves every fourth warp, so the
// warps of a narrow tile share its rows, and none is left without work.
template <class Shape>
struct WarpTile {
  int row, column, rows, columns;  // the last two are not positive if nothing is left for it

  CKREG_DEVICE WarpTile(const Tile& tile, int warp) {
    const int shift = (tile.columns > Shape::kWarpColumns) + (tile.columns > Shape::kSide / 2);
    const int bands = (tile.rows + kBand - 1) / kBand;
    const int height =
        uint32_t((bands << shift) + Shape::kConsumers - 1) / Shape::kConsumers * kBand;
    row = (warp >> shift) * height, column = (warp & ((1 << shift) - 1)) * Shape::kWarpColumns;
    columns = lesser(Shape::kWarpColumns, tile.columns - column);
    rows = columns > 0 ? lesser(height, tile.rows - row) : 0;
  }
};

template <class Shape>
struct DmmaMainloop {
  using T = typename Shape::Element;
  using Stage = DmmaStage<Shape>;
  using Sums = double[2][Shape::kWarpBands * 4];  // for 16 columns each, as for_each_sum reads them

  Stage* stages;
  Barrier *full, *empty;

  PipelineState<Shape::kStages> at;

  // Each count of bands has a loop of its own, so a short tile costs only the rows that it has.
  CKREG_DEVICE void multiply(Sums& sums, const DmmaWorkTile<Shape>& work, WarpTile<Shape> own) {
    const Reader a(work.along_k[kA], stages->a[own.rows > 0 ? own.row / kBand : 0]);
    const Reader b(work.along_k[kB], stages->b[own.column / kBand]);
    visit_constant<0, Shape::kWarpBands>((own.rows - 1) / kBand, [&](auto last) {
      multiply_bands<last + 1>(sums, a, b, work.slices);
    });
  }

 private:
  // A lane's two values of a band in a slice are four apart along K.
  struct Places {
    uint32_t of[2];

    CKREG_DEVICE void load(double (&fragment)[2], int band, bool early = true) const {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        fragment[half] = load_widened<T>(of[half] + band * Shape::kBandBytes, early);
    }
  };

  // In either layout, four steps along K flip bits of a lane's place. So one loop serves them all.
  struct Reader {
    uint32_t first, own, flip;

    CKREG_DEVICE Reader(bool along_k, const char* band)
        : first(shared_address(band)),
          own(Shape::place(along_k, threadIdx.x % 32 / 4, threadIdx.x % 4)),
          flip(Shape::place(along_k, 0, 4)) {}

    CKREG_DEVICE Places at(int stage, int slice) const {
      const uint32_t start = first + stage * sizeof(Stage), place = own ^ 2 * slice * flip;
      return {start + place, start + (place ^ flip)};
    }
  };

  static CKREG_DEVICE void mma(double* d, const double (&columns)[2][2], const double (&rows)[2]) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
        : "d"(columns[0][0]), "d"(columns[1][0]), "d"(columns[0][1]), "d"(columns[1][1]),
          "d"(rows[0]), "d"(rows[1]));
  }

  // A fragment is loaded again straight after its last use, half a slice before its next. What is
  // loaded after the last slice goes unused.
  template <int kBands>
  CKREG_DEVICE void multiply_bands(Sums& sums, Reader a, Reader b, int slices) {
    double rows[kBands][2], left[2][2], right[2][2];
    int slice = 0;
    full[at.index].wait(at.phase);
    Places in_a = a.at(at.index, 0), in_b = b.at(at.index, 0);
    in_b.load(left[0], 0), in_b.load(left[1], 1);
#pragma unroll
    for (int band = 0; band < kBands; ++band) in_a.load(rows[band], band, band < kBands / 2);
#pragma unroll 1
    do {
      in_b.load(right[0], 2), in_b.load(right[1], 3);
#pragma unroll
      for (int band = 0; band < kBands; ++band) mma(sums[0] + 4 * band, left, rows[band]);
      --slices;
      if (++slice == Shape::kStep / kSlice || !slices) {
        __syncwarp();
        if (threadIdx.x % 32 == 0) empty[at.index].arrive();
        slice = 0, at.next();
        if (slices) full[at.index].wait(at.phase);
      }
      in_a = a.at(at.index, slice), in_b = b.at(at.index, slice);
      in_b.load(left[0], 0), in_b.load(left[1], 1);
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        mma(sums[1] + 4 * band, right, rows[band]);
        in_a.load(rows[band], band, band < kBands / 2);
      }
    } while (slices);
  }
};

}  // namespace ckreg::cuda
