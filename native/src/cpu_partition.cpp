#include "cpu_partition.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu_host.h"
#include "cpu_shape.h"

namespace ckreg::cpu {
namespace {

constexpr int64_t kMaxStreamedRows = 64;
constexpr int64_t kMostSplitSums = 1 << 20;  // when K is split unasked
constexpr int64_t kPadding = 48;  // the most that the tile code adds to a line in scratch memory

// The size of the fewest equal parts of at most `limit`, which is a multiple of `unit`.
int64_t even_part(int64_t total, int64_t limit, int64_t unit) {
  return total <= limit ? total : round_up(ceil_div(total, ceil_div(total, limit)), unit);
}

int64_t round_down(int64_t value, int64_t unit) { return std::max(unit, value / unit * unit); }

// A small result with a long K has too few tiles for the threads, so it is split unasked.
int64_t split_count(const MergedProblem& problem, const Slice& slice, const Shape& shape,
                    int64_t unit) {
  const int64_t asked = problem.header->k_batch;
  if (asked > 1) return std::clamp<int64_t>(ceil_div(shape.depth, unit), 1, asked);
  const MergedGroup group = problem.group(slice.group);
  const double results = double(group.extent(kBatch)) * group.extent(kM) * group.extent(kN);
  if (problem.header->groups > 1 || results > kMostSplitSums / 8) return 1;
  return std::clamp<int64_t>(std::min<double>(shape.depth / 2048, kMostSplitSums / results), 1, 64);
}

// In elements. The packed block shares the L2 cache with those that are on their way, which matter
// less the more rows pass over it.
int64_t block_size(const Shape& shape, const TileCore& core) {
  const int parts = shape.rows >= 256 || shape.copies_left(core) ? 2 : 4;
  return std::min(l2_cache_bytes() / parts / core.operand_bytes,
                  kMaxBlockBytes / core.packing_bytes * 3 / 4);
}

int64_t packed_depth_step(const Shape& shape, const TileCore& core, int64_t depth) {
  if (depth <= 64) return depth;
  const int64_t most = kMaxPackedDepth * core.sum_bytes / core.packing_bytes;
  int64_t deepest =
      std::min<int64_t>(most, core.operand_bytes == 8 ? 384 : 2048 / core.operand_bytes);
  // One K tile leaves no sums to carry, and is worth narrower tiles.
  const int64_t narrowest = std::min<int64_t>(shape.columns, 8 * core.lanes);
  if (depth <= most && depth * narrowest <= block_size(shape, core)) deepest = most;
  // Each column tile copies the left operand anew, which costs more than carrying sums.
  if (shape.copies_left(core) && shape.left_depth.stride[0] != 1) {
    const int64_t columns = round_up(std::min<int64_t>(shape.columns, 512), core.panel_columns);
    deepest = std::clamp<int64_t>(block_size(shape, core) / columns, 192, deepest);
  }
  // Lines along the columns are best read whole. Few rows have few sums to carry between K tiles.
  if (shape.streaming_method() == Method::scaled_vectors && shape.columns > 256 && shape.rows < 128)
    deepest = std::clamp<int64_t>(4 * shape.rows, 64, 256) * core.sum_bytes / core.operand_bytes;
  // If an operand is contiguous along a later mode of K, a K tile holds whole runs of it.
  const int64_t run =
      std::max(UnitMode::of(shape.right_depth).period, UnitMode::of(shape.left_depth).period) * 16;
  const int64_t unit = shape.blocked ? kFormatDepth : run > 16 && run <= kMaxPackedDepth ? run : 16;
  return even_part(depth, round_down(deepest, unit), unit);
}

// The batches that a tile must hold to write E in vectors along them, or zero.
int64_t batches_across(const MergedProblem& problem, const Slice& slice, const Shape& shape) {
  const Modes batches = problem.group(slice.group).modes(problem.e(), kBatch);
  const bool widens =
      problem.multiplied_as() == DType::i8 && problem.dtype(problem.e()) != DType::i32;
  if (batches.stride[0] != 1 || slice.batch_end - slice.batch_begin < 2 || widens ||
      problem.header->gate != Gate::none || shape.depth > 1024)
    return 0;
  return batches.extent[0] <= 32 ? batches.extent[0] : 16;
}

void size_packed_tiles(const Shape& shape, const TileCore& core, Demand demand, Partition& cut) {
  const int64_t width = core.panel_columns, capacity = kMaxBlockBytes / core.sum_bytes;
  cut.depth_step = packed_depth_step(shape, core, cut.split_depth);
  const bool carries = cut.split_depth > cut.depth_step || shape.blocks > 1;
  cut.keeps_right = !carries && cut.splits == 1 && !cut.across_batches;

  // A short K counts as 32 deep, since packing pads it.
  int64_t unit = width, widest = block_size(shape, core) / std::max<int64_t>(cut.depth_step, 32);
  const int64_t run = UnitMode::of(shape.right_columns).period * 16;
  widest = std::min<int64_t>(widest, run > 16 && shape.blocks == 1 ? kMaxPackedColumns : 1024);
  // The sums of all batches wait in the L2 cache.
  const int64_t area =
      std::min(l2_cache_bytes(), kMaxBlockBytes) / 2 / core.sum_bytes / cut.tile_batches;
  if (cut.across_batches) widest = std::min(widest, area / std::min<int64_t>(shape.rows, 64));
  // If the right operand is contiguous along a later mode, a tile should hold whole runs of it.
  if (run > 16 && run <= widest)
    unit = std::lcm(run, width) <= widest ? std::lcm(run, width) : unit;
  cut.tile_columns = even_part(shape.columns, round_down(widest, unit), unit);

  const auto most_rows = [&] {  // for the sums that are kept
    const int64_t pitch = round_up(cut.tile_columns, 16);
    if (cut.across_batches) return round_down(area / pitch, core.strip_rows);
    return carries ? round_down(capacity / (shape.blocks * pitch), kBandRows) : shape.rows;
  };

  // More column tiles read or copy the left operand again. More row tiles pack the right one again,
  // in each thread if it is kept and otherwise in each tile.
  const int64_t row_unit = std::lcm(core.strip_rows, core.lanes);
  int64_t tallest = shape.rows;
  if (demand.pieces > 1) {
    const bool copies = shape.copies_left(core);
    const double patches = shape.rows < 192            ? ceil_div(demand.pieces, 2)
                           : cut.keeps_right || copies ? demand.threads
                                                       : 2 * demand.threads;
    const double side = std::sqrt(double(shape.rows) * shape.columns / patches);
    const int64_t wanted = std::max({4.0 * core.lanes, shape.columns / patches,
                                     side * (!copies            ? 0.6
                                             : shape.rows < 192 ? 1
                                                                : 1.5)});
    if (round_up(wanted, unit) < cut.tile_columns)
      cut.tile_columns = even_part(shape.columns, round_up(wanted, unit), unit);
    const int64_t column_tiles = ceil_div(shape.columns, cut.tile_columns);
    int64_t row_tiles = std::clamp<int64_t>(shape.rows / (cut.keeps_right ? 64 : 320), 1,
                                            ceil_div(demand.pieces, column_tiles));
    row_tiles = std::max(row_tiles, ceil_div(shape.rows, most_rows()));
    // A few tiles must go round evenly.
    while (row_tiles * column_tiles % demand.threads &&
           row_tiles * column_tiles < 4 * demand.threads)
      ++row_tiles;
    tallest = round_up(std::max<int64_t>(ceil_div(shape.rows, row_tiles), 32), row_unit);
  }
  tallest = std::min(tallest, most_rows());
  cut.tile_rows = even_part(shape.rows, tallest, tallest % row_unit ? core.strip_rows : row_unit);
}

void size_streamed_tiles(const Shape& shape, const TileCore& core, Demand demand, Partition& cut) {
  cut.tile_rows = even_part(shape.rows, kMaxStreamedRows, 1);
  int64_t deepest = kMaxBlockBytes / core.sum_bytes / cut.tile_rows - kPadding;
  if (shape.blocked) deepest = std::min(deepest, kMaxQuantizedDepth);
  const int64_t unit = std::max<int64_t>(cut.depth_unit, 16);
  cut.depth_step = even_part(cut.split_depth, round_down(deepest, unit), unit);
  // Lines along the columns stream best whole. Each tile converts the left rows anew.
  const bool scaled = cut.method == Method::scaled_vectors;
  const int64_t widest = scaled ? 2048 / shape.blocks : kMaxQuantizedColumns,
                narrowest = scaled ? 512 : 32;
  // Quantized lines are short, so it takes more of them to repay a tile.
  const int64_t pieces = shape.blocked ? round_up(ceil_div(demand.pieces, 4), demand.threads)
                                       : ceil_div(demand.pieces, 2);
  const int64_t wanted = round_up(ceil_div(shape.columns, pieces), 16);
  cut.tile_columns = even_part(shape.columns, std::clamp(wanted, narrowest, widest), 16);
}

// Each tile rounds its rows and unpacks its columns anew.
void size_rounded_tiles(const Shape& shape, const TileCore&, Demand demand, Partition& cut) {
  cut.depth_step = even_part(cut.split_depth, kMaxRoundedDepth, kFormatDepth);
  cut.tile_rows = even_part(shape.rows, kMaxRoundedRows, 1);
  const int64_t pieces = ceil_div(demand.pieces, 4 * ceil_div(shape.rows, cut.tile_rows));
  const int64_t wanted = round_up(ceil_div(shape.columns, std::max(pieces, demand.threads)), 64);
  cut.tile_columns = even_part(shape.columns, std::min(wanted, kMaxQuantizedColumns), 64);
}

}  // namespace

double work_of(const MergedProblem& problem, const Slice& slice, const TileCore& core) {
  const double m = slice.m_end - slice.m_begin, n = problem.group(slice.group).extent(kN);
  const double k = slice.zero ? 0 : slice.k_end - slice.k_begin;
  // Moving an element costs about as much as twelve multiply-adds.
  const double each = (m * n * k + 12 * (m * k + n * k)) * core.operand_bytes / 4 +
                      3 * m * n * core.sum_bytes + 4096;
  return m * n > 0 ? (slice.batch_end - slice.batch_begin) * each : 0;
}

Partition partition(const MergedProblem& problem, const Slice& slice, const TileCore& core,
                    Demand demand) {
  const MergedGroup group = problem.group(slice.group);
  const int64_t batches = slice.batch_end - slice.batch_begin;
  Partition cut{};
  if (batches == 0 || slice.m_begin == slice.m_end || group.extent(kN) == 0) return cut;

  const Shape shape = orient(problem, slice, core);
  const bool streams = shape.streams(core);
  cut.method = slice.zero ? Method::zero : streams ? shape.streaming_method() : Method::packed;
  cut.transposed = shape.transposed;
  for (const Side side : {kA, kB}) cut.loaded[side] = loaded_members(problem, group, side);
  cut.depth_unit = shape.blocked ? kFormatDepth : 1;
  cut.splits = split_count(problem, slice, shape, cut.depth_unit);
  cut.split_depth =
      std::min(shape.depth, round_up(ceil_div(shape.depth, cut.splits), cut.depth_unit));
  const bool joins_batches = cut.method == Method::packed && !core.rounds && shape.depth &&
                             cut.splits == 1 && shape.blocks == 1;
  // Sizing the tiles of a small product would take a tenth as long as computing it.
  if (joins_batches && batches == 1 && demand.pieces == 1 && shape.depth <= 128 &&
      shape.columns <= 128) {
    cut.depth_step = shape.depth;
    cut.tile_rows = shape.rows;
    cut.tile_columns = shape.columns;
    cut.tile_batches = cut.row_tiles = cut.column_tiles = cut.tiles = 1;
    return cut;
  }
  const int64_t across = joins_batches ? batches_across(problem, slice, shape) : 0;
  cut.across_batches = across;
  cut.tile_batches = std::max<int64_t>(across, 1);
  const int64_t gemms = ceil_div(batches, cut.tile_batches) * cut.splits;
  const Demand each{ceil_div(demand.pieces, gemms), ceil_div(demand.threads, gemms)};
  (streams       ? size_streamed_tiles
   : core.rounds ? size_rounded_tiles
                 : size_packed_tiles)(shape, core, each, cut);
  cut.row_tiles = ceil_div(shape.rows, cut.tile_rows);
  cut.column_tiles = ceil_div(shape.columns, cut.tile_columns);
  if (joins_batches && !across && cut.row_tiles * cut.column_tiles == 1)
    cut.tile_batches = std::max<int64_t>(batches / demand.pieces, 1);
  cut.keeps_right &= cut.row_tiles > 1;
  cut.tiles = ceil_div(batches, cut.tile_batches) * cut.row_tiles * cut.column_tiles;
  return cut;
}

Tile tile_at(const MergedProblem& problem, const Slice& slice, const Partition& cut,
             int64_t index) {
  const MergedGroup group = problem.group(slice.group);
  Operand left{problem.operand(kA), cut.loaded[kA], problem.combine(kA), kM};
  Operand right{problem.operand(kB), cut.loaded[kB], problem.combine(kB), kN};
  Range rows{slice.m_begin, slice.m_end}, columns{0, group.extent(kN) / sum_blocks(problem)};
  if (cut.transposed) {
    std::swap(left, right);
    std::swap(rows, columns);
  }
  int64_t row = cut.keeps_right ? take_coordinate(index, cut.row_tiles) : 0;
  const int64_t column = take_coordinate(index, cut.column_tiles);
  if (!cut.keeps_right) row = take_coordinate(index, cut.row_tiles);
  const int64_t batch = slice.batch_begin + index * cut.tile_batches;
  return {&problem,
          group,
          batch,
          std::min(cut.tile_batches, slice.batch_end - batch),
          left,
          right,
          rows.from(rows.begin + row * cut.tile_rows, cut.tile_rows),
          columns.from(columns.begin + column * cut.tile_columns, cut.tile_columns),
          {slice.k_begin, slice.zero ? slice.k_begin : slice.k_end},
          cut.depth_step,
          cut.method,
          nullptr,
          cut.across_batches,
          cut.keeps_right};
}

}  // namespace ckreg::cpu
