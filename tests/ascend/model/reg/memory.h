// Loads, stores, gathers and scatters between UB and registers.
#pragma once

#include "functions.h"

namespace AscendC {
namespace Reg {

enum class LoadDist {
  DIST_NORM, DIST_BRC_B8, DIST_BRC_B16, DIST_BRC_B32, DIST_UNPACK_B8, DIST_UNPACK_B16, DIST_UNPACK_B32, DIST_UNPACK4_B8,
  DIST_DINTLV_B8, DIST_DINTLV_B16, DIST_DINTLV_B32,
};

enum class StoreDist {
  DIST_NORM, DIST_NORM_B8, DIST_NORM_B16, DIST_NORM_B32, DIST_PACK_B16, DIST_PACK_B32, DIST_PACK_B64, DIST_PACK4_B32,
  DIST_FIRST_ELEMENT_B8, DIST_FIRST_ELEMENT_B16, DIST_FIRST_ELEMENT_B32,
  DIST_INTLV_B8, DIST_INTLV_B16, DIST_INTLV_B32,
};

enum class MemType { VEC_STORE, VEC_LOAD, VEC_ALL };

}  // namespace Reg

namespace model {

// The size of an element in the register and in UB, and whether UB holds just one.
struct Distribution {
  int lane;
  int stored;
  bool is_single = false;

  constexpr int alignment() const { return is_single ? stored : BLOCK; }

  // The vendor's examples name either the wide or the narrow type of a packed access.
  constexpr bool suits(int size) const { return size == lane || size == stored; }
};

constexpr Distribution distribution_of(Reg::LoadDist dist, int size) {
  const Distribution all[] = {{size, size}, {1, 1, true}, {2, 2, true}, {4, 4, true}, {2, 1}, {4, 2}, {8, 4}, {4, 1}};
  return all[static_cast<int>(dist)];
}

constexpr Distribution distribution_of(Reg::StoreDist dist, int size) {
  const Distribution all[] = {{size, size}, {1, 1}, {2, 2},       {4, 4},       {2, 1},      {4, 2},
                              {8, 4},       {4, 1}, {1, 1, true}, {2, 2, true}, {4, 4, true}};
  return all[static_cast<int>(dist)];
}

inline void load_register(uint8_t* to, const void* pointer, Distribution shape) {
  const VectorFunction& run = VectorFunction::begin_access("LoadAlign");
  const int lanes = REGISTER / shape.lane;
  uint8_t loaded[REGISTER];
  run.read(loaded, run.address_of(pointer, shape.alignment()), (shape.is_single ? 1 : lanes) * shape.stored);
  std::memset(to, 0, REGISTER);
  for (int lane = 0; lane < lanes; ++lane)
    std::memcpy(to + lane * shape.lane, loaded + (shape.is_single ? 0 : lane * shape.stored), shape.stored);
}

inline void store_register(void* pointer, const uint8_t* from, const Reg::MaskReg& mask, Distribution shape) {
  VectorFunction& run = VectorFunction::begin_access("StoreAlign");
  const int64_t address = run.address_of(pointer, shape.alignment());
  if (shape.is_single) return run.write(address, from, shape.stored);
  for (int lane = 0; lane < REGISTER / shape.lane; ++lane)
    if (mask.bits[lane * shape.lane]) run.write(address + lane * shape.stored, from + lane * shape.lane, shape.stored);
}

template <class To, class From, class Index>
constexpr bool can_gather() {
  if (is_one_of<From, int8_t>) return is_one_of<To, int16_t> && is_one_of<Index, uint16_t>;
  if (is_one_of<From, uint8_t>) return is_one_of<To, uint16_t> && is_one_of<Index, uint16_t>;
  const bool is_wide_enough = sizeof(Index) == sizeof(From) || (sizeof(Index) == 4 && sizeof(From) == 8);
  return std::is_same_v<To, From> && std::is_unsigned_v<Index> && is_wide_enough;
}

}  // namespace model

namespace Reg {

template <class T = DefaultType, LoadDist dist = LoadDist::DIST_NORM, class U>
void LoadAlign(U& dst, T* src) {
  model::check_type<T, U, model::ANY_TYPE>();
  constexpr model::Distribution shape = model::distribution_of(dist, sizeof(T));
  static_assert(shape.suits(sizeof(T)), "the LoadDist is for elements of another size");
  static_assert(sizeof(T) < 8 || dist == LoadDist::DIST_NORM, "64-bit elements are loaded only with DIST_NORM");
  model::load_register(dst.bytes, src, shape);
}

template <class T = DefaultType, StoreDist dist = StoreDist::DIST_NORM, class U>
void StoreAlign(T* dst, U& src, MaskReg& mask) {
  model::check_type<T, U, model::ANY_TYPE>();
  constexpr model::Distribution shape = model::distribution_of(dist, sizeof(T));
  static_assert(shape.suits(sizeof(T)), "the StoreDist is for elements of another size");
  model::store_register(dst, src.bytes, mask, shape);
}

// Bytes are zero-extended to 16 bits, even signed ones.
template <class T = DefaultType, class From, class Index = DefaultType, class U, class V>
void Gather(U& dst, From* base, V& index, MaskReg& mask) {
  using To = typename U::ActualT;
  model::check_type<T, U, model::ANY_TYPE>();
  model::check_type<Index, V, model::WIDE_UNSIGNED>();
  static_assert(model::can_gather<To, From, typename V::ActualT>(), "the 950 has no Gather on these types");
  const auto& run = model::VectorFunction::begin_access("Gather");
  const int64_t address = run.address_of(base, model::BLOCK);
  model::write_register(dst, mask, [&](int lane) {
    model::require_range("an index", index.get(lane), 0, model::MEMORIES[model::UB].size);
    uint8_t element[sizeof(To)] = {};
    run.read(element, address + index.get(lane) * sizeof(From), sizeof(From));
    return model::load<To>(element);
  });
}

// Of bytes, the even lanes go.
template <class T = DefaultType, class Index = DefaultType, class U, class V>
void Scatter(T* base, U& src, V& index, MaskReg& mask) {
  using I = typename V::ActualT;
  model::check_type<T, U, model::ANY_TYPE>();
  model::check_type<Index, V, model::WIDE_UNSIGNED>();
  static_assert(sizeof(I) == std::max<size_t>(sizeof(T), 2), "only indices as wide as the lanes are modelled");
  auto& run = model::VectorFunction::begin_access("Scatter");
  const int64_t address = run.address_of(base, model::BLOCK);
  for (int lane = 0; lane < model::lanes_of<I>; ++lane) {
    if (!mask.bits[lane * sizeof(I)]) continue;
    model::require_range("an index", index.get(lane), 0, model::MEMORIES[model::UB].size);
    for (int other = 0; other < lane; ++other)
      model::require(!mask.bits[other * sizeof(I)] || index.get(other) != index.get(lane), "an index comes twice");
    run.write(address + index.get(lane) * sizeof(T), src.bytes + lane * sizeof(I), sizeof(T));
  }
}

// A store after a load goes unchecked: it is safe when it depends on the load through registers.
template <MemType earlier, MemType later>
void LocalMemBar() {
  static_assert((earlier == MemType::VEC_ALL) == (later == MemType::VEC_ALL), "VEC_ALL pairs only with itself");
  static_assert(earlier != MemType::VEC_LOAD || later != MemType::VEC_LOAD, "there is no barrier between loads");
  auto& run = model::VectorFunction::begin_access("LocalMemBar");
  if (earlier == MemType::VEC_LOAD) return;
  if (later != MemType::VEC_STORE) run.order_stores_before_loads();
  if (later != MemType::VEC_LOAD) run.order_stores_before_stores();
}

}  // namespace Reg
}  // namespace AscendC
