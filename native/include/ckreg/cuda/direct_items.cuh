// A thread's arithmetic in the direct core: from the operands in shared memory to sums there.
#pragma once

#include "ckreg/cuda/direct_instructions.cuh"

namespace ckreg::cuda::direct {

CKREG_DEVICE void write_items(const Items& items) {
#pragma unroll 1
  for (uint32_t index = threadIdx.x; (index & ~31) < items.count; index += kThreads) {
    uint32_t rest = index, operands = 0, result = 0, coordinates = 0, edges = items.edge_bias,
             addend = 0;
#pragma unroll 1
    for (int i = 0; i < items.rank; ++i) {
      const Items::Digit& digit = items.digits[i];
      const uint32_t at = digit.extent.take(rest);
      operands += at * digit.operands, result += at * digit.result;
      coordinates += at * digit.coordinates, edges += at * digit.edges, addend += at * digit.addend;
    }
    if ((edges + items.next_column_edge) & Items::kEdgeGuards) result |= Item::kOneColumn;
    if (rest || edges & Items::kEdgeGuards) result = Item::kIdle;
    if (items.addends) shared<uint16_t>(items.addends + index * sizeof(uint16_t)) = addend;
    shared<Item>(items.table + index * sizeof(Item)) = {operands, uint16_t(result),
                                                        uint16_t(coordinates)};
  }
}

template <class Acc>
CKREG_DEVICE void write_addends(const Plan& plan, const Visit& visit) {
  const Epilogue::D& d = plan.epilogue.ds[0];
#pragma unroll 1
  for (uint32_t index = threadIdx.x; index < plan.addends.count; index += kThreads) {
    uint32_t rest = index, biased = visit.bias;
    int64_t offset = visit.d_offset[0];
#pragma unroll 1
    for (int i = 0; i < plan.addends.rank; ++i) {
      const Addends::Digit& digit = plan.addends.digits[i];
      const uint32_t at = digit.extent.take(rest);
      offset += at * d.stride[digit.mode], biased += at * digit.coordinates;
    }
    if (biased & plan.guards) continue;
    visit_dtype<true>(d.dtype, [&]<class T>(T) {
      shared<Acc>(plan.addends.data + index * sizeof(Acc)) =
          Acc(plan.epilogue.steps[0].beta) *
          convert<Acc>(global<T>(d.address + offset * sizeof(T)));
    });
  }
}

template <class A, class B, int kVariant>
struct Sums {
  using Acc = Accumulator<A>;
  static constexpr int kAs = variant_of(kVariant).a, kBs = variant_of(kVariant).b;
  static constexpr int kResults = variant_of(kVariant).results();
  static constexpr bool kPaired = variant_of(kVariant).paired, kMma = variant_of(kVariant).tensor;

  Acc at[kResults] = {};

  // A term past the end of K reads stale memory, and must count for nothing even if that is a NaN.
  CKREG_DEVICE void add(const Plan& plan, Place first_a, Place first_b, uint32_t biased) {
    Place a[kAs], b[kBs];
#pragma unroll
    for (int i = 0; i < kAs; ++i) a[i] = first_a + plan.operand_offsets[kA][i];
#pragma unroll
    for (int j = 0; j < kBs; ++j) b[j] = first_b + plan.operand_offsets[kB][j];
    const auto counts = [&](const Term& term) {
      return !((biased + term.coordinates) & plan.k_guards);
    };
    if constexpr (kMma && sizeof(A) == 2) {
      if (plan.packed) {
#pragma unroll 2
        for (int k = 0; k < plan.term_count; ++k) {
          const Term term = plan.terms[k];
          add_fragments(a, b, counts(term) ? ~0u : 0, [&](int side, Place place) {
            return (place + term.offset[side]).as<uint32_t>();
          });
        }
        return;
      }
#pragma unroll 2
      for (int k = 0; k < plan.term_count; k += 2) {
        const Term low = plan.terms[k], high = plan.terms[k + 1];
        const uint32_t mask = (counts(low) ? 0xffff : 0) | (counts(high) ? 0xffff0000 : 0);
        add_fragments(a, b, mask, [&](int side, Place place) {
          return __byte_perm((place + low.offset[side]).as<uint16_t>(),
                             (place + high.offset[side]).as<uint16_t>(), 0x5410);
        });
      }
    } else {
      constexpr int kUnroll = kResults == 1 ? 4 : kPaired || kResults * sizeof(Acc) > 64 ? 1 : 2;
#pragma unroll kUnroll
      for (int k = 0; k < plan.term_count; ++k) {
        const Term term = plan.terms[k];
        Acc x[kAs], y[kBs];
#pragma unroll
        for (int i = 0; i < kAs; ++i)
          x[i] = convert<Acc>((a[i] + term.offset[kA]).template as<A>());
#pragma unroll
        for (int j = 0; j < kBs; ++j)
          y[j] = convert<Acc>((b[j] + term.offset[kB]).template as<B>());
        add_products(x, y, counts(term));
      }
    }
  }

  CKREG_DEVICE void add_addends(const Plan& plan, uint32_t index, uint32_t result) {
    if (result == Item::kIdle) return;
    const uint32_t own = shared<uint16_t>(plan.items.addends + index * sizeof(uint16_t));
    const Place first = Place::of(plan.addends.data + own);
    const Place columns[] = {first,
                             first + (result & Item::kOneColumn ? 0 : plan.items.next_addend)};
    const Acc alpha = plan.epilogue.steps[0].alpha;
#pragma unroll
    for (int i = 0; i < kResults; ++i) {
      const Place place = columns[kMma ? i % 2 : 0] + plan.addends.offsets[i >> kMma];
      at[i] = fma(alpha, at[i], place.as<Acc>());
    }
  }

  template <class T>
  CKREG_DEVICE void store(const Plan& plan, uint32_t data, uint32_t result) const {
    if (result == Item::kIdle) return;
    const Place first = Place::of(data + (kMma ? result & ~Item::kOneColumn : result));
#pragma unroll
    for (int i = 0; i < kResults; i += 1 + kMma) {
      const Place place = first + plan.result_offsets[i >> kMma];
      store_one<T>(place, at[i]);
      if constexpr (kMma)
        if (!(result & Item::kOneColumn)) store_one<T>(place + plan.items.next_column, at[i + 1]);
    }
  }

 private:
  CKREG_DEVICE void add_fragments(const Place (&a)[kAs], const Place (&b)[kBs], uint32_t mask,
                                  auto pair) {
    uint32_t x[kAs], y[kBs];
#pragma unroll
    for (int i = 0; i < kAs; ++i) x[i] = pair(kA, a[i]) & mask;
#pragma unroll
    for (int j = 0; j < kBs; ++j) y[j] = pair(kB, b[j]) & mask;
#pragma unroll
    for (int i = 0; i < kAs; i += 2)
#pragma unroll
      for (int j = 0; j < kBs; ++j)
        multiply_fragments<A>(at + 2 * (i * kBs + j), at + 2 * ((i + 1) * kBs + j), x + i, y[j]);
  }
  CKREG_DEVICE void add_products(const Acc (&x)[kAs], const Acc (&y)[kBs], bool counts) {
#pragma unroll
    for (int i = 0; i < kResults; i += 1 + kMma) {
      const Acc a = x[kPaired ? i : (i >> kMma) / kBs], b = y[(i >> kMma) % kBs];
      if constexpr (kMma) {
        multiply_fragments(at + i, counts ? a : 0, counts ? b : 0);
      } else {
        at[i] = counts ? fma(a, b, at[i]) : at[i];
      }
    }
  }

  template <class T>
  static CKREG_DEVICE void store_one(Place place, Acc sum) {
    if constexpr (sizeof(T) == 2) {
      place.as<uint16_t>() = uint16_t(pack<T>(sum, 0));  // four times the rate of a conversion
    } else {
      place.as<T>() = sum;
    }
  }
};

}  // namespace ckreg::cuda::direct
