// One way to run a problem on the direct core: a box, its items, and its place in shared memory.
#pragma once

#include <bit>

#include "ckreg/cuda/direct_shape.h"

namespace ckreg::cuda::direct {

constexpr int kWarp = 32, kWarps = kThreads / kWarp, kNone = -1;
constexpr int kImage = kMostRank;       // the mode, in the result, of threads that share a sum
constexpr int kMostOffset = 0xfff0;     // that an item can hold
constexpr int kManyTiles = 2048;        // enough to keep any card busy
constexpr int kMostElements = 1 << 15;  // of a tensor's part of a box

inline int parts(int whole, int part) { return (whole + part - 1) / part; }

// Neighbouring lanes that lie along a mode.
struct Lanes {
  int mode = kNone, count = 1;
};

// What the search varies.
struct Choice {
  int variant;
  int least_terms;  // idle threads take a part of K, down to this many terms for each
  int box[kMostRank];
  bool overlaps = false;  // whether boxes do, so that each writes whole sectors
  Lanes lanes[2];
  int item_order = kResult;  // the tensor whose order the other lanes follow
  // For each tensor: at most how many modes make a row, and how each stride is padded.
  int row_rank[3] = {kMostRank, kMostRank, kMostRank};
  uint8_t padding[3][kMostRank + 1] = {};
};

// A tensor's part of the box in shared memory. The first `row_rank` of its modes make a row.
struct Region {
  int row_rank, length, rows, pieces, digits, bytes;
  int granule;  // the alignment of every row's start, up to a sector
  int reach;    // of the items, which may read past the box
  int stride[kMostRank + 1];

  // A warp takes one or more rows at a time, and passes along them.
  int row_rounds(int lane_bits) const { return ((rows << lane_bits) + kWarp - 1) / kWarp; }
  int passes(int lane_bits) const { return ((pieces - 1) >> lane_bits) + 1; }

  // The threads of a row take all of it at once, or at least 256 bytes. A round costs about two
  // passes, and the block waits for its slowest warp.
  int lane_bits() const {
    const int most = lesser<int>(std::bit_width(unsigned(pieces - 1)), 8);
    const auto cost = [&](int bits) {
      return (row_rounds(bits) + 2 * parts(row_rounds(bits), kWarps)) * (2 + passes(bits));
    };
    int best = most;
    for (int bits = most - 1; bits >= 4; --bits)
      if (cost(bits) < cost(best)) best = bits;
    return best;
  }
};

// A digit of an item's number. Only in a fragment do the tensors take it along different modes.
struct ItemDigit {
  int extent, mode[3], step[3];
};

struct Draft : Choice {
  const Shape* shape;
  int64_t boxes[kMostRank], tiles, k_boxes;
  int overlapping = kNone, overlap = 0;  // the mode, and the indices that neighbours share

  int register_mode[2], fragment_mode[3];  // a fragment's are of M, N and K
  // Of each mode: what items cover, how much of that leading lanes do, and how often the rest
  // repeats it. For K, each item then has `terms` more.
  int width[kMostRank], leading[kMostRank], repeats[kMostRank], terms[kMostRank];
  int items, images, term_count;
  int field[kMostRank], field_bits[kMostRank];  // of the coordinates
  bool copied, packed;
  int addends, addend_stride[kMostRank + 1];
  Region regions[3];

  Draft(const Shape& shape, const Choice& choice) : Choice(choice), shape(&shape) {}

  // Works out all else from the choice. False if the kernel cannot run it in `budget` bytes.
  bool complete(int budget) {
    if (overlaps && !find_overlap()) return false;
    tiles = k_boxes = 1;
    for (int m = 0; m < shape->rank(); ++m) {
      boxes[m] = 1 + quotient<int64_t>(shape->modes[m].extent - box[m] + step(m) - 1, step(m));
      (m < shape->kept ? tiles : k_boxes) *= boxes[m];
    }
    if (!share_out() || !place_fields()) return false;
    copied = shape->is_plain() && !shape->empty_sum && images == 1 && !may_split();
    if ((overlaps && !copied) || !place_addends()) return false;
    return lay_out(kA) && lay_out(kB) && lay_out(kResult) && shared_bytes() <= budget;
  }

  bool may_split() const { return k_boxes > 1 && tiles < kManyTiles; }
  int step(int m) const { return m == overlapping ? box[m] - overlap : box[m]; }
  // What the last box lacks.
  int lacking(int m) const {
    return int((boxes[m] - 1) * step(m) + box[m] - shape->modes[m].extent);
  }
  int warps() const { return parts(items, kWarp); }
  int stage_bytes() const { return regions[kA].bytes + regions[kB].bytes; }
  int covered(int m) const { return leading[m] * repeats[m] * terms[m]; }
  int element_size(int tensor) const {
    return tensor == kResult && !copied ? shape->sum_size() : shape->size(tensor);
  }

  // Two stages of A and B, the result, the rows, the ring, the items and the addends.
  int shared_bytes() const {
    const int rows = regions[kA].rows + regions[kB].rows + regions[kResult].rows;
    const int used = 2 * stage_bytes() + regions[kResult].bytes + rows * int(sizeof(Row)) +
                     Visit::kRing * int(sizeof(Visit)) + warps() * kWarp * int(sizeof(Item)) +
                     (addends ? warps() * kWarp * 2 + addends * shape->sum_size() : 0);
    const int read = greater(regions[kA].reach, regions[kA].bytes + regions[kB].reach);
    return greater(used, stage_bytes() + read);
  }

  // The index along its mode of an item's register. The last ones step back to stay in the box,
  // and repeat some results.
  int register_index(int side, int i) const {
    const int m = register_mode[side];
    return lesser(i * width[m], box[m] - width[m]);
  }

  bool lay_out(int tensor) {
    Region& region = regions[tensor];
    const std::vector<int>& order = shape->order[tensor];
    const int size = element_size(tensor);
    const bool chunked = tensor != kResult || copied;
    int64_t elements = 1, alignment = shape->aligned[tensor] ? 32 : size;
    for (const int m : order) {
      if ((elements *= box[m]) > kMostElements) return false;
      if (boxes[m] > 1) alignment |= (box[m] | step(m)) * shape->modes[m].stride[tensor] * size;
    }
    std::fill_n(region.stride, shape->rank(), 0);

    // A row of an operand may have small gaps. Only its last mode may be cut.
    region.length = size, region.row_rank = 0;
    for (const int m : order) {
      const int64_t stride = shape->modes[m].stride[tensor] * size;
      const bool joins = tensor == kResult ? stride == region.length
                                           : stride > 0 && stride <= region.length + kChunkBytes;
      if (!joins || region.row_rank == row_rank[tensor]) break;
      if (region.length + (box[m] - 1) * stride > kMostOffset) return false;
      region.stride[m] = int(stride), region.length += (box[m] - 1) * int(stride);
      ++region.row_rank;
      if (boxes[m] > 1) break;
    }
    if (tensor == kResult && overlaps && region.row_rank != overlapping + 1) return false;
    for (size_t i = region.row_rank; i < order.size(); ++i)
      alignment |= shape->modes[order[i]].stride[tensor] * size;
    region.granule = int((alignment | 32) & -(alignment | 32));

    // No chunk may hold parts of two rows.
    const int granule = lesser(region.granule, kChunkBytes), slack = kChunkBytes - granule;
    int span = chunked ? ((region.length + granule - 1) & -granule) + slack : region.length;
    region.pieces = chunked ? parts(region.length + slack, kChunkBytes) : region.length / size;
    region.rows = 1, region.digits = 0;
    const auto repeat = [&](int m, int count) {
      const int pad = padding[tensor][m];
      int stride = span;
      if (chunked) {
        stride += int((shape->modes[m].stride[tensor] * size - span) & 15) + pad * kChunkBytes;
      } else if (const int unit = size << pad >> 1; pad) {
        stride = (parts(span, unit) | 1) * unit;
      }
      region.stride[m] = stride;
      span = int(lesser<int64_t>(span + int64_t(count - 1) * stride, kMostOffset + 1));
    };
    for (size_t i = region.row_rank; i < order.size(); ++i)
      if (const int m = order[i]; box[m] > 1)
        repeat(m, box[m]), region.rows *= box[m], ++region.digits;
    if (tensor == kResult && images > 1) {
      repeat(kImage, images);
      span = images * region.stride[kImage];
    }
    region.reach = region.bytes = parts(span, kChunkBytes) * kChunkBytes;
    if (tensor != kResult)
      for (const int m : order) region.reach += (covered(m) - width[m]) * region.stride[m];
    return region.reach <= kMostOffset && region.digits <= kMostRowDigits;
  }

  // Fills `digits`, the fastest first, and returns their number.
  int item_digits(ItemDigit* digits) const {
    int count = 0, image = 1;
    const auto add = [&](int m, int extent, int step) {
      if (extent == 1) return;
      const bool summed = m >= shape->kept;
      digits[count++] = {extent, {m, m, summed ? kImage : m}, {step, step, summed ? image : step}};
      if (summed) image *= extent;
    };
    if (variant_of(variant).tensor) {
      const auto [m, n, k] = fragment_mode;
      digits[count++] = {4, {k, k, n}, {1 + packed, 1 + packed, 2}};
      digits[count++] = {8, {m, n, m}, {1, 1, 1}};
    }
    for (const Lanes& each : lanes)
      if (each.mode != kNone) add(each.mode, each.count, 1);
    uint32_t done = 0;
    const auto add_rest = [&](int m) {
      if (!(done >> m & 1)) add(m, repeats[m], leading[m]);
      done |= 1 << m;
    };
    for (const int m : shape->order[item_order])
      if (leading[m] == 1) add_rest(m);
    for (int m = 0; m < shape->rank(); ++m) add_rest(m);
    return count;
  }

 private:
  // Neighbours along the first mode of E that is cut must have a sector's boundary in common.
  bool find_overlap() {
    int m = 0;
    while (m < shape->kept && box[m] == shape->modes[m].extent) ++m;
    if (m == shape->kept || shape->modes[m].stride[kResult] <= 0) return false;
    const int size = shape->size(kResult);
    int64_t alignment = shape->aligned[kResult] ? kChunkBytes : size;
    for (int i = m; i < shape->kept; ++i) alignment |= shape->modes[i].stride[kResult] * size;
    const int64_t bytes = kSectorBytes - (alignment & -alignment);
    overlapping = m, overlap = int(ceil_div(bytes, shape->modes[m].stride[kResult] * size));
    return box[m] >= 2 * overlap;
  }
  // Of the modes that `fits`, the one of which `count` lanes or registers waste the least.
  int least_wasteful(int count, bool inner, auto fits) const {
    int best = kNone;
    float least = 0;
    for (int m = 0; m < shape->rank(); ++m) {
      if (!fits(m)) continue;
      // Lanes do best along a contiguous mode, so registers leave those to them.
      const int64_t* stride = shape->modes[m].stride;
      const int contiguous = (stride[kA] == 1) + (stride[kB] == 1) + (stride[kResult] == 1);
      const int groups = parts(width[m], leading[m]);
      const float waste = float(parts(groups, count) * count) / groups;
      const float score = waste + (inner ? -0.03f : 0.03f) * contiguous - 1e-6f * box[m];
      if (best == kNone || score < least) best = m, least = score;
    }
    return best;
  }

  // Divides the box among registers, lanes, further threads and terms.
  bool share_out() {
    const Variant kind = variant_of(variant);
    const int rank = shape->rank(), kept = shape->kept;
    for (int m = 0; m < rank; ++m) width[m] = box[m], leading[m] = terms[m] = 1;
    for (const int side : {kA, kB}) {
      const auto fits = [&](int m) {
        if (shape->modes[m].extent == 1) return variant == kThinMma && side == kB;
        return kind.paired ? m < kept : shape->owns(side, m);
      };
      const int count = side == kA ? kind.a : kind.paired ? 1 : kind.b;
      register_mode[side] = kNone;
      if (kind.tensor) {
        if ((fragment_mode[side] = least_wasteful(8, true, fits)) == kNone) return false;
        leading[fragment_mode[side]] = 8;
      }
      if (count == 1) continue;
      const int m = register_mode[side] = least_wasteful(count, false, fits);
      if (m == kNone) return false;
      width[m] = parts(box[m], count);
    }
    packed = kind.tensor && shape->paired_sums && box[kept] % 2 == 0 && box[kept] > 4;
    if (kind.tensor) {
      fragment_mode[2] = packed ? kept : least_wasteful(4, true, [&](int m) { return m >= kept; });
      if (fragment_mode[2] == kNone) return false;
      leading[fragment_mode[2]] = packed ? 8 : 4;
    }

    int64_t count = kind.tensor ? kWarp : 1, depth = 1;
    int digits = kind.tensor ? 2 : 0;
    images = 1;
    for (const Lanes& each : lanes) {
      if (each.mode == kNone) continue;
      leading[each.mode] = each.count, count *= each.count, ++digits;
      if (each.mode >= kept) images *= each.count;
    }
    for (int m = 0; m < rank; ++m) {
      repeats[m] = parts(width[m], leading[m]);
      if (((m < kept ? count : depth) *= repeats[m]) > kMostElements) return false;
    }
    // Sums stay in registers from one box of K to the next, so a thread then has one item.
    if (k_boxes > 1 && count > kThreads) return false;
    int spare = int(lesser(kThreads / count, depth / least_terms));
    term_count = 1;
    for (int m = kept; m < rank; ++m) {
      terms[m] = parts(repeats[m], greater(spare, 1));
      repeats[m] = parts(repeats[m], terms[m]);
      spare /= repeats[m], count *= repeats[m], images *= repeats[m], term_count *= terms[m];
    }
    for (int m = 0; m < rank; ++m) digits += repeats[m] > 1;
    items = int(count);
    return term_count <= kMostTerms && digits <= kMostItemDigits;
  }

  // A D with all of E's modes may be E itself, which a neighbour that overlaps would overwrite.
  bool place_addends() {
    addends = copied && shape->adds;
    if (!addends) return true;
    std::fill_n(addend_stride, kMostRank + 1, 0);
    int digits = 0;
    bool whole = true;
    for (int m = 0; m < shape->kept; ++m) {
      const bool varies = shape->modes[m].stride[3];
      whole &= varies || shape->modes[m].extent == 1;
      if (!varies || box[m] == 1) continue;
      addend_stride[m] = addends * shape->sum_size(), addends *= box[m], ++digits;
      if (addends * shape->sum_size() > kMostOffset) return false;
    }
    return digits <= kMostRowDigits && !(whole && overlaps);
  }

  // K's come first, since an item holds only 16 bits.
  bool place_fields() {
    int next = 0;
    for (int m = shape->rank() - 1; m >= 0; --m) {
      const int most = m < shape->kept ? box[m] : covered(m);
      field[m] = kNone;
      if (most == box[m] && !lacking(m)) continue;
      field[m] = next, field_bits[m] = std::bit_width(unsigned(most - 1));
      next += field_bits[m] + 1;
      if (next > (m < shape->kept ? std::countr_zero(kVoid) : 16)) return false;
    }
    return true;
  }
};

}  // namespace ckreg::cuda::direct
