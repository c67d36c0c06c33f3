// Copies between a block of any tensor and rows of T in scratch memory.
#pragma once

#include "ckreg/cpu/tile.h"
#include "ckreg/cpu/words.h"

namespace ckreg::cpu::inline CKREG_ISA {

// Calls `body(place in the range, offset, length)` for each stretch along the fastest mode.
template <class Body>
CKREG_INLINE void for_each_run(const Modes& modes, Range range, Body body) {
  // Dividing is slow, so the second mode is walked by its stride.
  int64_t offset = 0, within = range.begin, extent = range.end, seconds = modes.rank == 1;
  for (int64_t index = range.begin; index < range.end; --seconds, within = 0) {
    if (!seconds) {
      int64_t rest = index;
      extent = modes.extent[0];
      within = take_coordinate(rest, extent);
      offset = modes.offset(index - within);
      seconds = modes.extent[1] - take_coordinate(rest, modes.extent[1]);
    }
    const int64_t length = lesser(range.end - index, extent - within);
    body(index - range.begin, offset + within * modes.stride[0], length);
    index += length;
    if (index < range.end) offset += modes.stride[1];
  }
}

// How many neighbours along the unit mode follow the flat index, itself included.
CKREG_INLINE int64_t left_in_mode(const UnitMode& unit, int64_t index) {
  take_coordinate(index, unit.period);
  return unit.extent - take_coordinate(index, unit.extent);
}

// The same for each stretch along the unit mode, whose elements are a period apart in the range.
template <class Body>
CKREG_INLINE void for_each_unit_run(const Modes& modes, Range range, Body body) {
  const UnitMode unit = UnitMode::of(modes);
  if (unit.period == 1) return for_each_run(modes, range, body);
  for (int64_t start = 0; start < lesser(unit.period, range.size()); ++start) {
    for (int64_t place = start; place < range.size();) {
      const int64_t length = lesser(left_in_mode(unit, range.begin + place),
                                    ceil_div(range.size() - place, unit.period));
      body(place, modes.offset(range.begin + place), length);
      place += length * unit.period;
    }
  }
}

inline void list_offsets(const Modes& modes, Range range, int64_t* offsets, int64_t scale = 1) {
  const int64_t stride = modes.stride[0] * scale;
  for_each_run(modes, range, [&](int64_t place, int64_t offset, int64_t length) {
#pragma GCC unroll 1
    for (int64_t i = 0, at = offset * scale; i < length; ++i, at += stride)
      offsets[place + i] = in_scalar(at);
  });
}

// The last offset is repeated to fill a vector.
template <class T>
void list_padded_offsets(const Modes& modes, Range range, int64_t* offsets) {
  list_offsets(modes, range, offsets);
  for (int64_t i = range.size(); i % kLanes<T>; ++i) offsets[i] = offsets[i - 1];
}

// Holds a padded line. An odd number of cache lines spreads the lines over the cache's sets.
CKREG_INLINE constexpr int64_t line_pitch(int64_t length) { return round_up(length, 32) + 16; }

// Some rows of a matrix, by their offsets, and a range of its columns.
struct Lines {
  const Matrix& matrix;
  const int64_t* offsets;
  int64_t count;
  Range columns;
};

template <class T, DType kType>
CKREG_INLINE Vec<T> gather(const Storage<kType>* from, int64_t stride, int count) {
  Storage<kType> elements[kLanes<T>];
  CKREG_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) elements[i] = i < count ? from[i * stride] : 0;
  return load_widened<T, kType>(elements);
}

template <class T, DType kType>
void load_run(const Storage<kType>* base, int64_t stride, int64_t length, const Lines& lines, T* to,
              int64_t pitch, bool starts_a_vector) {
  const int tail = length % kLanes<T>;
  const int64_t whole = length - tail;
  const int64_t* const offsets = lines.offsets;
  const int64_t count = lines.count;
  if (stride == 1 && length <= 4 * kLanes<T>) {
    // Across the lines, since loops along such short ones would be mostly overhead.
    const auto down = [&](int64_t i, int lanes, bool padded) __attribute__((always_inline)) {
      for (int64_t line = 0; line < count; ++line) {
        const Vec<T> v = load_widened<T, kType>(base + i + offsets[line], lanes);
        if (padded)
          store(to + i + line * pitch, v);
        else
          store_first(to + i + line * pitch, v, lanes * sizeof(T));
      }
    };
    for (int64_t i = 0; i < whole; i += kLanes<T>) down(i, kLanes<T>, true);
    if (tail) down(whole, tail, starts_a_vector);
    return;
  }
  for (int64_t line = 0; line < count; ++line, to += pitch) {
    const Storage<kType>* from = base + offsets[line];
    if (stride == 1) {
      for (int64_t i = 0; i < whole; i += kLanes<T>)
        store(to + i, load_widened<T, kType>(from + i));
    } else if (stride == 0) {
      const Vec<T> repeated = gather<T, kType>(from, 0, kLanes<T>);
      for (int64_t i = 0; i < whole; i += kLanes<T>) store(to + i, repeated);
    } else {
      for (int64_t i = 0; i < whole; i += kLanes<T>)
        store(to + i, gather<T, kType>(from + i * stride, stride, kLanes<T>));
    }
    if (!tail) continue;
    const Vec<T> last = stride == 1 ? load_widened<T, kType>(from + whole, tail)
                                    : gather<T, kType>(from + whole * stride, stride, tail);
    if (starts_a_vector)
      store(to + whole, last);
    else
      store_first(to + whole, last, tail * sizeof(T));
  }
}

// Each line is padded with zeros to a whole vector.
template <class T>
void load_lines(const Lines& lines, T* to, int64_t pitch) {
  const Modes& modes = lines.matrix.columns;
  const int64_t whole = lines.columns.size() / kLanes<T> * kLanes<T>;
  if (modes.rank > 1 && whole < lines.columns.size())
    for (int64_t line = 0; line < lines.count; ++line) store(to + line * pitch + whole, Vec<T>{});
  for_each_run(modes, lines.columns, [&](int64_t place, int64_t offset, int64_t length) {
    with_dtype(lines.matrix.type, [&]<DType kType>() {
      if constexpr (!kSame<T, Wrapping> || is_integer(kType))
        load_run<T, kType>(reinterpret_cast<const Storage<kType>*>(lines.matrix.base) + offset,
                           modes.stride[0], length, lines, to + place, pitch,
                           place % kLanes<T> == 0);
    });
  });
}

template <class T, DType kType>
CKREG_INLINE void store_run(Storage<kType>* base, int64_t stride, int64_t length,
                            const Lines& lines, const T* from, int64_t pitch) {
  const int64_t* const offsets = lines.offsets;
  const int64_t count = lines.count;
  const auto load_some = [](const T* sums, int lanes) __attribute__((always_inline)) {
    return load_widened<T, kOwnType<T>>(own_storage(sums), lanes);
  };
  if (stride == 1 && length < kLanes<T> && kType == kOwnType<T>) {
    // Two plain stores that overlap are quicker than a masked one.
    for (int64_t line = 0; line < count; ++line, from += pitch)
      copy_few<sizeof(Vec<T>) / 2>(reinterpret_cast<char*>(base + offsets[line]),
                                   reinterpret_cast<const char*>(from), length * sizeof(T));
  } else if (stride == 1 && length < kLanes<T>) {
    for (int64_t line = 0; line < count; ++line, from += pitch)
      store_narrowed<T, kType>(base + offsets[line], load_some(from, length), length);
  } else if (stride == 1) {
    // A ragged last vector overlaps the one before it.
    for (int64_t line = 0, last = length - kLanes<T>; line < count; ++line, from += pitch) {
      Storage<kType>* const to = base + offsets[line];
      int64_t i = 0;
#if CKREG_PAIRED
      if constexpr (kType == DType::bf16 && kSame<T, float>)
        for (; i + kLanes<T> <= last; i += 2 * kLanes<T>)
          store(to + i, pair_along(load(from + i), load(from + i + kLanes<T>)));
#endif
      for (; i < last; i = in_scalar(i + kLanes<T>))
        store_narrowed<T, kType>(to + i, load(from + i));
      store_narrowed<T, kType>(to + last, load(from + last));
    }
  } else {
    for (int64_t line = 0; line < count; ++line, from += pitch) {
      Storage<kType>* const to = base + offsets[line];
      for (int64_t done = 0; done < length; done += kLanes<T>) {
        const int used = lesser<int64_t>(kLanes<T>, length - done);
        Storage<kType> narrowed[kLanes<T>];
        const Storage<kType>* elements = narrowed;
        if constexpr (kType == kOwnType<T>)
          elements = own_storage(from + done);
        else
          store_narrowed<T, kType>(narrowed, load_some(from + done, used));
        for (int i = 0; i < used; i = in_scalar(i + 1)) to[(done + i) * stride] = elements[i];
      }
    }
  }
}

template <class T, DType kType>
void store_lines_as(const Lines& lines, const T* from, int64_t pitch) {
  const Modes modes = lines.matrix.columns;
  auto* const base = reinterpret_cast<Storage<kType>*>(lines.matrix.base);
  for_each_run(modes, lines.columns,
               [&](int64_t place, int64_t offset, int64_t length) __attribute__((always_inline)) {
                 store_run<T, kType>(base + offset, modes.stride[0], length, lines, from + place,
                                     pitch);
               });
}

template <class T>
void store_lines(const Lines& lines, const T* from, int64_t pitch) {
  with_dtype(lines.matrix.type, [&]<DType kType>() {
    if constexpr (kSame<T, Wrapping> ? kType == DType::i32 : is_floating(kType))
      store_lines_as<T, kType>(lines, from, pitch);
  });
}

}  // namespace ckreg::cpu::inline CKREG_ISA
