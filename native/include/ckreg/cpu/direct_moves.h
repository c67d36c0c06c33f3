// The direct core's copies of a tile between memory and a buffer. A last block that would be short
// overlaps the one before it, so that few of them need masks.
#pragma once

#include "ckreg/cpu/convert.h"
#include "ckreg/cpu/direct_routines.h"
#include "ckreg/cpu/shuffle.h"

namespace ckreg::cpu::direct::inline CKREG_ISA {

inline constexpr int kLineBytes = 64, kLineVectors = kLineBytes / CKREG_VECTOR_BYTES;

CKREG_INLINE void prefetch(const char* at, int64_t ahead) { __builtin_prefetch(at + ahead); }

// Hides where an address came from. The compiler would otherwise keep each offset from it in a
// register of its own, and run out of them.
template <class Address>
CKREG_INLINE Address opaque(Address address) {
  asm volatile("" : "+r"(address));
  return address;
}

// Calls `body` with the start of each block. `count` is at least kWidth.
template <int kWidth, class Body>
CKREG_INLINE void each_block(int64_t count, Body body) {
  for (int64_t i = 0; i < count; i += kWidth) body(lesser(i, count - kWidth));
}

template <class Body>
CKREG_INLINE void each_start(const Pass& pass, char* memory, char* buffer, Body body) {
  for (const Place *start = pass.starts, *end = start + pass.start_count; start != end; ++start)
    body(memory + start->memory, buffer + start->buffer);
}

template <class Body>
CKREG_INLINE void each_run(const Pass& pass, char* memory, char* buffer, Body body) {
  const Place pitch = pass.pitch;
  const int64_t across = pass.across;
  each_start(pass, memory, buffer, [&](char* run, char* row) {
    for (int64_t i = 0; i < across; ++i, run += pitch.memory, row += pitch.buffer) body(run, row);
  });
}

// Calls `line` for each whole cache line of a run, and `vector` for the vectors that end it.
template <int kWidth, int kSize, class Line, class Vector>
CKREG_INLINE void each_line(const char* run, int64_t count, int64_t ahead, Line line,
                            Vector vector) {
  constexpr int kEach = greater(kWidth, kLineBytes / kSize);
  int64_t i = 0;
  for (; i + kEach <= count; i += kEach) {
    prefetch(run + i * kSize, ahead);
    line.template operator()<kEach>(i);
  }
  prefetch(run + lesser(i, count - 1) * kSize, ahead);
  prefetch(run + (count - 1) * kSize, ahead);
  for (; i < count; i = in_scalar(i + kWidth)) vector(lesser(i, count - kWidth));
}

// The even lanes of a, and the odd ones of b.
template <class T>
constexpr int even_then_odd(int lane) {
  return 2 * lane + (2 * lane >= kLanes<T>);
}

// The buffer is filled in order and has room at its end, so a short run may store a whole vector.
template <class T, DType kType>
void load_runs(const Pass& pass, Cursor memory, char* buffer) {
  using Element = Storage<kType>;
  constexpr int kWidth = kLanes<T>, kSize = sizeof(Element);
  const int64_t count = pass.along, step = pass.step.memory;
  if (count < 1 || count > INT32_MAX / 8) __builtin_unreachable();
  const auto read = [&](const char* from, int lanes) {
    prefetch(from, memory.ahead);
    return load_widened<T, kType>(reinterpret_cast<const Element*>(from), lanes);
  };
  const auto each = [&](auto body) { each_run(pass, memory.at, buffer, body); };
  if (step == kSize && count >= kWidth) {
    each([&](const char* run, char* row) {
      const auto vector = [&](int64_t i) {
        const auto* const from = reinterpret_cast<const Element*>(run) + i;
        store(row + i * sizeof(T), load_widened<T, kType>(from));
      };
      const auto line = [&]<int kCount>(int64_t i) {
        CKREG_UNROLL
        for (int j = 0; j < kCount; j += kWidth) vector(i + j);
      };
      each_line<kWidth, kSize>(run, count, memory.ahead, line, vector);
    });
  } else if (step == kSize) {
    each([&](const char* run, char* row) { store(row, read(run, count)); });
  } else if (step == 2 * kSize && count >= kWidth) {
    each([&](const char* run, char* row) {
      each_block<kWidth>(count, [&](int64_t i) {
        const char *const low = run + 2 * i * kSize, *const high = low + (kWidth - 1) * kSize;
        store(row + i * sizeof(T),
              shuffle<even_then_odd<T>>(read(low, kWidth), read(high, kWidth)));
      });
    });
  } else if (step == 0) {
    each([&](const char* run, char* row) {
      const Vec<T> same = splat(read(run, 1)[0]);
      for (int64_t i = 0; i < count; i += kWidth) store(row + i * sizeof(T), same);
    });
  } else {
    each([&](const char* run, char* row) {
      for (int64_t i = 0; i < count; i += kWidth) {
        Element gathered[kWidth] = {};
        for (int64_t j = 0; j < lesser<int64_t>(kWidth, count - i); j = in_scalar(j + 1))
          gathered[j] = load_as<Element>(run + (i + j) * step);
        store(row + i * sizeof(T), load_widened<T, kType>(gathered));
      }
    });
  }
}

constexpr int odd_lane(int lane) { return 2 * lane + 1; }

// Two vectors at once take fewer shuffles. A NaN comes from arithmetic, so its upper half is a NaN.
CKREG_INLINE Vec<uint16_t> pair_to_bfloat16(Vec<float> low, Vec<float> high) {
  const auto rounded = [](Vec<float> x) {
    const auto bits = bits_as<Vec<uint32_t>>(x);
    return bits_as<Vec<uint16_t>>(bits + (x == x ? 0x7fff + (bits >> 16 & 1) : 0));
  };
  return shuffle<odd_lane>(rounded(low), rounded(high));
}

template <class T, DType kType>
void store_runs(const Pass& pass, Cursor memory, char* buffer) {
  using Element = Storage<kType>;
  constexpr int kWidth = kLanes<T>, kSize = sizeof(Element);
  const int64_t count = pass.along, step = pass.step.memory;
  if (count < 1 || count > INT32_MAX / 8) __builtin_unreachable();
  const auto write = [&](char* to, const char* from, int lanes) {
    store_narrowed<T, kType>(reinterpret_cast<Element*>(to), load_as<Vec<T>>(from), lanes);
  };
  const auto each = [&](auto body) { each_run(pass, memory.at, buffer, body); };
  if (step == kSize && count >= kWidth) {
    each([&](char* run, const char* row) {
      const auto sums = [&](int64_t i) { return load_as<Vec<T>>(row + i * sizeof(T)); };
      const auto vector = [&](int64_t i) { write(run + i * kSize, row + i * sizeof(T), kWidth); };
      const auto line = [&]<int kCount>(int64_t i) {
        constexpr bool kInPairs = kSame<T, float> && kType == DType::bf16;
        CKREG_UNROLL
        for (int j = 0; j < kCount; j += kWidth << kInPairs) {
          if constexpr (kInPairs)
            store(run + (i + j) * kSize, pair_to_bfloat16(sums(i + j), sums(i + j + kWidth)));
          else
            vector(i + j);
        }
      };
      each_line<kWidth, kSize>(run, count, memory.ahead, line, vector);
    });
  } else if (step == kSize) {
    each([&](char* run, const char* row) {
      prefetch(run, memory.ahead);
      write(run, row, count);
    });
  } else {
    each([&](char* run, const char* row) {
      for (int64_t i = 0; i < count; i += kWidth) {
        Element narrowed[kWidth];
        store_narrowed<T, kType>(narrowed, load_as<Vec<T>>(row + i * sizeof(T)));
        for (int64_t j = 0; j < lesser<int64_t>(kWidth, count - i); j = in_scalar(j + 1))
          store(run + (i + j) * step, narrowed[j]);
      }
    });
  }
}

template <class T, bool kStores>
void move_elements(const Pass& pass, Cursor memory, char* buffer) {
  const int64_t count = pass.along;
  const Place step = pass.step;
  each_run(pass, memory.at, buffer, [&](char* far, char* near) {
    for (int64_t i = count; i; i = in_scalar(i - 1), far += step.memory, near += step.buffer)
      store(kStores ? far : near, load_as<T>(kStores ? near : far));
  });
}

template <class Half, int... kIndex>
CKREG_INLINE auto joined(Half low, Half high) {
  if constexpr (sizeof...(kIndex) == 2 * sizeof(Half) / sizeof(low[0]))
    return __builtin_shufflevector(low, high, kIndex...);
  else
    return joined<Half, kIndex..., sizeof...(kIndex)>(low, high);
}

template <int kUpper, class Whole, int... kIndex>
CKREG_INLINE auto half_of(Whole v) {
  constexpr int kHalf = sizeof(Whole) / sizeof(v[0]) / 2;
  if constexpr (sizeof...(kIndex) == kHalf)
    return __builtin_shufflevector(v, v, (kUpper * kHalf + kIndex)...);
  else
    return half_of<kUpper, Whole, kIndex..., sizeof...(kIndex)>(v);
}

// The cell that starts at lane i is that of row `first + i`.
template <class T, int kCount, class Row>
CKREG_INLINE Pack<T, kCount> load_cells(Row row, int first) {
  if constexpr (kCount == kCell<T>)
    return load_as<Pack<T, kCount>>(row(first));
  else
    return joined(load_cells<T, kCount / 2>(row, first),
                  load_cells<T, kCount / 2>(row, first + kCount / 2));
}

template <class T, int kCount, class Row>
CKREG_INLINE void store_cells(Row row, int first, Pack<T, kCount> v) {
  if constexpr (kCount == kCell<T>) {
    store(row(first), v);
  } else {
    store_cells<T, kCount / 2>(row, first, half_of<0>(v));
    store_cells<T, kCount / 2>(row, first + kCount / 2, half_of<1>(v));
  }
}

template <class T>
CKREG_INLINE void transpose_within_cells(Vec<T> (&rows)[kCell<T>]) {
  constexpr int kHalf = kCell<T> / 2;
  CKREG_UNROLL
  for (int round = 1; round < kCell<T>; round *= 2) {
    Vec<T> zipped[kCell<T>];
    CKREG_UNROLL
    for (int i = 0; i < kHalf; ++i) {
      zipped[2 * i] = shuffle<zip<T, 0>>(rows[i], rows[i + kHalf]);
      zipped[2 * i + 1] = shuffle<zip<T, 1>>(rows[i], rows[i + kHalf]);
    }
    CKREG_UNROLL
    for (int i = 0; i < kCell<T>; ++i) rows[i] = zipped[i];
  }
}

// From kTo rows of kFrom elements to kFrom rows of kTo.
template <class T, int kFrom, int kTo, DType kType = kOwnType<T>, class From, class To>
CKREG_INLINE void transpose_block(From from, To to) {
  constexpr int kCount = lesser(kFrom, kTo);
  Vec<T> rows[kCount];
  CKREG_UNROLL
  for (int i = 0; i < kCount; ++i)
    rows[i] = kFrom < kTo
                  ? load_cells<T, kLanes<T>>(from, i)
                  : load_widened<T, kType>(reinterpret_cast<const Storage<kType>*>(from(i)));
  if constexpr (kFrom == kTo)
    transpose<T>(rows);
  else
    transpose_within_cells<T>(rows);
  CKREG_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if constexpr (kTo < kFrom)
      store_cells<T, kLanes<T>>(to, i, rows[i]);
    else
      store(to(i), rows[i]);
  }
}

template <class T, bool kStores, int kAlong, int kAcross, DType kType = kOwnType<T>>
void move_transposed(const Pass& given, Cursor memory, char* buffer) {
  constexpr int kSize = size_of(kType);
  const Pass pass = given;  // which no store can then be thought to change
  each_start(pass, memory.at, buffer, [&](char* far, char* near) {
    each_block<kAcross>(pass.across, [&](int64_t across) {
      each_block<kAlong>(pass.along, [&](int64_t along) __attribute__((always_inline)) {
        const int64_t* const far_rows = opaque(pass.memory_rows + across);
        const int64_t* const near_rows = opaque(pass.buffer_rows + along);
        char* const far_block = opaque(far + along * kSize);
        char* const near_block = opaque(near + across * sizeof(T));
        const auto far_row = [&](int i) { return far_block + far_rows[i]; };
        const auto near_row = [&](int i) { return near_block + near_rows[i]; };
        const auto request = [&](int offset) {
          const int64_t* const rows = opaque(far_rows);
          const char* const next = opaque(far_block + memory.ahead + offset);
          CKREG_UNROLL
          for (int i = 0; i < kAcross; ++i) prefetch(next, rows[i]);
        };
        if (memory.ahead && along * kSize % kLineBytes == 0) request(0);
        if (memory.ahead && along + kAlong == pass.along) request((kAlong - 1) * kSize);
        if constexpr (kStores)
          transpose_block<T, kAcross, kAlong>(near_row, far_row);
        else
          transpose_block<T, kAlong, kAcross, kType>(far_row, near_row);
      });
    });
  });
}

// Which of the kRows vectors that are read, laid end to end, gives each lane of vector kOut.
template <class T, bool kStores, int kRows, int kOut>
struct Weave {
  static constexpr int source(int lane) {
    const int at = kOut * kLanes<T> + lane;
    return kStores ? at % kRows * kLanes<T> + at / kRows : lane * kRows + kOut;
  }
  static constexpr int of_two(int lane) { return source(lane) % (2 * kLanes<T>); }
  static constexpr int of_third(int lane) {
    return source(lane) < 2 * kLanes<T> ? lane : source(lane) - kLanes<T>;
  }

  template <class To>
  static CKREG_INLINE void write(const Vec<T> (&in)[kRows], To to) {
    const Vec<T> two = shuffle<of_two>(in[0], in[1]);
    store(to(kOut), kRows == 2 ? two : shuffle<of_third>(two, in[kRows - 1]));
    if constexpr (kOut + 1 < kRows) Weave<T, kStores, kRows, kOut + 1>::write(in, to);
  }
};

template <class T, bool kStores, int kRows>
void move_woven(const Pass& given, Cursor memory, char* buffer) {
  const Pass pass = given;
  const int64_t pitch = pass.buffer_rows[1];
  each_start(pass, memory.at, buffer, [&](char* far, char* near) {
    each_block<kLanes<T>>(pass.across, [&](int64_t across) {
      const auto far_row = [&](int i) { return far + (across * kRows + i * kLanes<T>)*sizeof(T); };
      const auto near_row = [&](int i) { return near + across * sizeof(T) + i * pitch; };
      Vec<T> in[kRows];
      CKREG_UNROLL
      for (int i = 0; i < kRows; ++i) {
        prefetch(far_row(i), memory.ahead);
        in[i] = load_as<Vec<T>>(kStores ? near_row(i) : far_row(i));
      }
      Weave<T, kStores, kRows, 0>::write(in,
                                         [&](int i) { return kStores ? far_row(i) : near_row(i); });
    });
  });
}

template <class T, bool kStores>
Pass::Routine pass_routine(Way way, DType type) {
  Pass::Routine converting = nullptr;
  switch (way) {
    case Way::runs:
      with_dtype(type, [&]<DType kType>() {
        if constexpr (!kStores)
          converting = load_runs<T, kType>;
        else if constexpr (is_floating(kType))
          converting = store_runs<T, kType>;
      });
      break;
    case Way::elements:
      return move_elements<T, kStores>;
    case Way::squares:
      if constexpr (kSame<T, float> && !kStores) {
        if (type == DType::f16) return move_transposed<T, false, kLanes<T>, kLanes<T>, DType::f16>;
        if (type == DType::bf16)
          return move_transposed<T, false, kLanes<T>, kLanes<T>, DType::bf16>;
      }
      return move_transposed<T, kStores, kLanes<T>, kLanes<T>>;
    case Way::memory_cells:
      return move_transposed<T, kStores, kCell<T>, kLanes<T>>;
    case Way::buffer_cells:
      return move_transposed<T, kStores, kLanes<T>, kCell<T>>;
    case Way::pairs:
      return move_woven<T, kStores, 2>;
    case Way::triples:
      return move_woven<T, kStores, 3>;
  }
  return converting;
}

}  // namespace ckreg::cpu::direct::inline CKREG_ISA
