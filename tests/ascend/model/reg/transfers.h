// The loads and stores that resample, go by blocks, carry masks, or need no alignment.
#pragma once

#include "memory.h"
#include "shuffles.h"

namespace AscendC::Reg {

enum class MaskDist { DIST_NORM, DIST_US, DIST_DS, DIST_PACK };
enum class DataCopyMode { DATA_BLOCK_COPY };

template <class T = DefaultType, LoadDist dist, class U>
void LoadAlign(U& even, U& odd, T* src) {
  static_assert(dist == (sizeof(T) == 1 ? LoadDist::DIST_DINTLV_B8
                         : sizeof(T) == 2 ? LoadDist::DIST_DINTLV_B16 : LoadDist::DIST_DINTLV_B32));
  LoadAlign(even, src);
  LoadAlign(odd, src + model::lanes_of<T>);
  DeInterleave(even, odd, even, odd);
}

// The mask has no effect.
template <class T = DefaultType, StoreDist dist, class U>
void StoreAlign(T* dst, U& even, U& odd, MaskReg&) {
  static_assert(dist == (sizeof(T) == 1 ? StoreDist::DIST_INTLV_B8
                         : sizeof(T) == 2 ? StoreDist::DIST_INTLV_B16 : StoreDist::DIST_INTLV_B32));
  U halves[2];
  Interleave(halves[0], halves[1], even, odd);
  auto& run = model::VectorFunction::begin_access("StoreAlign");
  for (int k : {0, 1})
    run.write(run.address_of(dst, model::BLOCK) + k * model::REGISTER, halves[k].bytes, model::REGISTER);
}

template <class T, MaskDist dist = MaskDist::DIST_NORM>
void LoadAlign(MaskReg& dst, T* src) {
  static_assert(dist != MaskDist::DIST_PACK, "DIST_PACK is for stores");
  constexpr int bytes = dist == MaskDist::DIST_US ? 16 : dist == MaskDist::DIST_DS ? 64 : 32;
  const auto& run = model::VectorFunction::begin_access("LoadAlign");
  uint8_t loaded[bytes];
  run.read(loaded, run.address_of(src, std::min(bytes, 32)), bytes);
  for (int bit = 0; bit < model::REGISTER; ++bit) dst.bits[bit] = model::bit_at(loaded, bit * bytes / 32);
}

template <class T, MaskDist dist = MaskDist::DIST_NORM>
void StoreAlign(T* dst, MaskReg& src) {
  static_assert(dist == MaskDist::DIST_NORM || dist == MaskDist::DIST_PACK, "this MaskDist is for loads");
  const std::vector<uint8_t> bytes = model::packed(src, dist == MaskDist::DIST_PACK ? 2 : 1);
  auto& run = model::VectorFunction::begin_access("StoreAlign");
  run.write(run.address_of(dst, bytes.size()), bytes.data(), bytes.size());
}

template <class T = DefaultType, class U, class V>
void GatherB(U& dst, T* base, V& starts, MaskReg& mask) {
  model::check_type<T, U, model::ANY_TYPE>();
  model::check_type<uint32_t, V, model::ANY_TYPE>();
  const auto& run = model::VectorFunction::begin_access("GatherB");
  U result = model::splat(T{});
  model::each_block(mask, [&](int block) {
    const int64_t address = run.address_of(reinterpret_cast<uint8_t*>(base) + starts.get(block), model::BLOCK);
    run.read(result.bytes + block * model::BLOCK, address, model::BLOCK);
  });
  dst = result;
}

template <class T = DefaultType, DataCopyMode, class U>
void LoadAlign(U& dst, T* src, uint32_t stride, MaskReg& mask) {
  RegTensor<uint32_t> starts;
  for (int block = 0; block < 8; ++block) starts.set(block, block * stride * model::BLOCK);
  GatherB(dst, src, starts, mask);
}

template <class T = DefaultType, DataCopyMode, class U>
void StoreAlign(T* dst, U& src, uint32_t stride, MaskReg& mask) {
  model::check_type<T, U, model::ANY_TYPE>();
  auto& run = model::VectorFunction::begin_access("StoreAlign");
  model::each_block(mask, [&](int block) {
    const int64_t address = run.address_of(dst, model::BLOCK) + block * stride * model::BLOCK;
    run.write(address, src.bytes + block * model::BLOCK, model::BLOCK);
  });
}

template <class T = DefaultType, class U>
void Load(U& dst, T* src) {
  model::check_type<T, U, model::ANY_TYPE>();
  const auto& run = model::VectorFunction::begin_access("Load");
  run.read(dst.bytes, run.address_of(src, sizeof(T)), model::REGISTER);
}

template <class T = DefaultType, class U>
void Store(T* dst, U& src, uint32_t count) {
  model::check_type<T, U, model::ANY_TYPE>();
  auto& run = model::VectorFunction::begin_access("Store");
  model::require_range("the count", count, 0, model::lanes_of<T>);
  run.write(run.address_of(dst, sizeof(T)), src.bytes, count * sizeof(T));
}

struct UnalignRegForLoad {
  int64_t block = -1;  // of UB, that it holds
};

template <class T>
void LoadUnAlignPre(UnalignRegForLoad& held, T* src) {
  held.block = model::VectorFunction::begin_access("LoadUnAlignPre").address_of(src, sizeof(T)) / model::BLOCK;
}

template <class T = DefaultType, class U>
void LoadUnAlign(U& dst, UnalignRegForLoad& held, T*& src, uint32_t stride) {
  const int64_t address = model::VectorFunction::begin_access("LoadUnAlign").address_of(src, sizeof(T));
  model::require(address % model::BLOCK == 0 || held.block == address / model::BLOCK, "the first block is not held");
  Load(dst, src);
  LoadUnAlignPre(held, src += stride);
}

// It holds back what follows the last whole block, until the next store or StoreUnAlignPost.
struct UnalignRegForStore {
  ~UnalignRegForStore() { model::require(tail.empty(), "an unaligned store was never finished"); }

  void append(const void* dst, const uint8_t* from, int64_t bytes, bool flushes) {
    auto& run = model::VectorFunction::begin_access("StoreUnAlign");
    const int64_t address = run.address_of(dst, 1), first = address - tail.size();
    model::require(tail.empty() || address == end, "this does not go on from the end of the last unaligned store");
    tail.insert(tail.end(), from, from + bytes);
    end = address + bytes;
    const int64_t written = flushes ? end - first : std::max<int64_t>(end - end % model::BLOCK - first, 0);
    if (written != 0) run.write(first, tail.data(), written);
    tail.erase(tail.begin(), tail.begin() + written);
  }

  std::vector<uint8_t> tail;
  int64_t end = 0;
};

template <class T = DefaultType, class U>
void StoreUnAlign(T*& dst, U& src, UnalignRegForStore& held, uint32_t count) {
  model::check_type<T, U, model::ANY_TYPE>();
  model::require_range("the count", count, 0, model::lanes_of<T>);
  held.append(dst, src.bytes, count * sizeof(T), false);
  dst += count;
}

template <class T>
void StoreUnAlign(T*& dst, MaskReg& src, UnalignRegForStore& held) {
  static_assert(sizeof(T) == 2 || sizeof(T) == 4, "a mask goes to elements of 16 or 32 bits");
  const std::vector<uint8_t> bytes = model::packed(src, sizeof(T));
  held.append(dst, bytes.data(), bytes.size(), false);
  dst += bytes.size() / sizeof(T);
}

template <class T>
void StoreUnAlignPost(T*& dst, UnalignRegForStore& held, int32_t stride) {
  held.append(dst, nullptr, 0, true);
  dst += stride;
}

// These two find their place from AR.
template <class T = DefaultType, class Element>
void StoreUnAlign(T* base, RegTensor<Element>& src, UnalignRegForStore& held) {
  model::check_type<T, RegTensor<Element>, model::ANY_TYPE>();
  const model::Core& at = model::core();
  held.append(reinterpret_cast<uint8_t*>(base) + at.squeezed - at.last_squeezed, src.bytes, at.last_squeezed, false);
}

template <class T>
void StoreUnAlignPost(T* base, UnalignRegForStore& held) {
  held.append(reinterpret_cast<uint8_t*>(base) + model::core().squeezed, nullptr, 0, true);
}

}  // namespace AscendC::Reg
