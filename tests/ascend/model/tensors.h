// Views of global and on-chip memory.
#pragma once

#include "numbers.h"

namespace AscendC {

enum class TPosition : uint8_t { A1, A2, B1, B2, CO1, VECIN, VECOUT, VECCALC };

namespace model {

constexpr Memory memory_at(TPosition position) {
  switch (position) {
    case TPosition::A1:
    case TPosition::B1: return L1;
    case TPosition::A2: return L0A;
    case TPosition::B2: return L0B;
    case TPosition::CO1: return L0C;
    default: return UB;
  }
}

// The bytes from a view's start to the end of the tensor that it was cut from.
struct Region {
  Memory memory = UB;
  int64_t origin = 0;
  int64_t start = 0;
  int64_t end = 0;

  uint8_t* at(int64_t offset, int64_t bytes) const {
    using std::to_string;
    const int64_t first = start + offset;
    if (offset < 0 || first + bytes > end)
      fail(std::string(MEMORIES[memory].name) + " bytes " + to_string(first) + ".." + to_string(first + bytes) +
           " are outside the tensor at " + to_string(start) + ".." + to_string(end));
    return contents_of(memory) + first;
  }

  const Region& in(Memory expected, int64_t alignment) const {
    if (memory != expected)
      fail(std::string("an operand is in ") + MEMORIES[memory].name + ", not " + MEMORIES[expected].name);
    require_multiple("an operand's address", start, alignment);
    return *this;
  }

  const Region& in(Memory expected) const { return in(expected, MEMORIES[expected].alignment); }
};

template <class T>
inline constexpr bool is_element = std::is_integral_v<T> || is_one_of<T, half, bfloat16_t, float>;

}  // namespace model

template <class T>
class LocalTensor {
  static_assert(model::is_element<T>, "the chip has no such element type");

 public:
  LocalTensor() = default;

  // Both cores of a mixed kernel may declare a tensor, so its core is checked only when it is used.
  LocalTensor(TPosition position, model::U32 address, model::U32 elements) {
    model::core().call = "LocalTensor";
    region.memory = model::memory_at(position);
    region.origin = region.start = address;
    region.end = region.start + elements * model::size_of<T>;
    model::require(elements != 0, "the tensor is empty");
    model::require_multiple("the size in bytes", region.end - region.start, model::BLOCK);
    model::require_multiple("the address", region.start, model::BLOCK);
    model::require_range("the end address", region.end, 0, model::MEMORIES[region.memory].capacity());
  }

  LocalTensor operator[](model::U32 offset) const {
    LocalTensor view = *this;
    view.region.start += offset * model::size_of<T>;
    return view;
  }

  template <class U>
  LocalTensor<U> ReinterpretCast() const {
    LocalTensor<U> view;
    view.region = region;
    return view;
  }

  // An integer, as on the device, so that it has to be cast.
  uint64_t GetPhyAddr() const {
    model::begin_scalar("GetPhyAddr").exposed_tensors.insert({region.origin, region.end});
    return reinterpret_cast<uintptr_t>(region.in(model::UB, 1).at(0, 0));
  }

  T GetValue(model::U32 index) const { return model::load<T>(element("GetValue", index)); }

  template <class S>
  void SetValue(model::U32 index, const S value) const {
    model::store<T>(element("SetValue", index), static_cast<T>(value));
  }

  model::Region region;

 private:
  uint8_t* element(const char* call, int64_t index) const {
    model::begin(call, model::Kind::AIV);
    return region.in(model::UB, sizeof(T)).at(index * model::size_of<T>, sizeof(T));
  }
};

// Global memory is the host's. The device does not bound accesses to it, and neither does the model.
template <class T>
class GlobalTensor {
  static_assert(model::is_element<T>, "the chip has no such element type");

 public:
  void SetGlobalBuffer(T* buffer, uint64_t /*elements*/ = 0) {
    address_ = reinterpret_cast<uintptr_t>(buffer);
    is_set_ = true;
  }

  GlobalTensor operator[](uint64_t offset) const {
    GlobalTensor view = *this;
    view.address_ += offset * sizeof(T);
    return view;
  }

  T GetValue(uint64_t offset) const {
    model::begin("GetValue");
    return model::load<T>((*this)[offset].bytes());
  }

  void SetValue(uint64_t offset, T value) const {
    model::begin("SetValue");
    model::store((*this)[offset].bytes(), value);
  }

  T* GetPhyAddr(uint64_t offset) const { return reinterpret_cast<T*>((*this)[offset].bytes()); }

  uint8_t* bytes() const {
    model::require(is_set_, "a GlobalTensor is used before SetGlobalBuffer");
    return reinterpret_cast<uint8_t*>(address_);
  }

 private:
  uintptr_t address_ = 0;
  bool is_set_ = false;
};

}  // namespace AscendC
