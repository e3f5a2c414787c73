// The state of one core, and how the model reports misuse.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <map>
#include <set>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#ifndef __NPU_ARCH__
#define __NPU_ARCH__ 2201
#endif
static_assert(__NPU_ARCH__ == 2201 || __NPU_ARCH__ == 3510, "only A2 and the 950 are modelled");

namespace AscendC::model {

// Constants that depend on the chip are not inline: the loader would share them between libraries built for both.
constexpr bool IS_950 = __NPU_ARCH__ == 3510;

inline constexpr int64_t BLOCK = 32;
inline constexpr int64_t REPEAT = 256;
inline constexpr int64_t FRACTAL = 512;

template <class T, class... Allowed>
inline constexpr bool is_one_of = (std::is_same_v<T, Allowed> || ...);

template <class T>
inline constexpr int64_t size_of = sizeof(T);

constexpr int64_t ceil_div(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

// A kernel that is not mixed starts as EITHER and takes the kind of its first vector or cube instruction.
enum class Kind { EITHER, AIC, AIV };
enum class Atomic { NONE, ADD, MAX, MIN };
enum Memory { UB, L1, L0A, L0B, L0C, MEMORY_COUNT };

struct MemoryInfo {
  const char* name;
  int64_t size;
  int64_t reserved;
  int64_t alignment;

  constexpr int64_t capacity() const { return size - reserved; }
};

// The reserved bytes are those that the vendor's library and compiler keep for themselves.
constexpr MemoryInfo MEMORIES[MEMORY_COUNT] = {
    {"UB", (IS_950 ? 256 : 192) * 1024, 8 * 1024 + (IS_950 ? 0 : 256), 32},
    {"L1", 512 * 1024, IS_950 ? 0 : 256, 32},
    {"L0A", 64 * 1024, 0, 512},
    {"L0B", 64 * 1024, 0, 512},
    {"L0C", (IS_950 ? 256 : 128) * 1024, 0, 64},
};

class Group;

struct Core {
  Kind kind = Kind::EITHER;
  int64_t block = 0;  // among the cores of its kind
  int64_t blocks = 1;
  int sub_block = 0;
  Group* group = nullptr;  // null unless the kernel is mixed
  const char* call = "kernel";
  bool is_initialised = false;
  bool is_in_vector_function = false;
  bool saturates = true;                // CTRL[48] is 0
  bool saturates_integer_casts = true;  // CTRL[59] is 0
  bool obeys_cast_traits = false;       // CTRL[60] is 0
  bool counts = false;
  uint64_t mask_low = 0;
  uint64_t mask_high = 0;
  int64_t squeezed = 0;       // the register AR
  int64_t last_squeezed = 0;  // the bytes that the last Squeeze added to it
  Atomic atomic = Atomic::NONE;
  const void* atomic_type = nullptr;
  std::set<std::pair<std::string, int32_t>> raised_flags;
  std::map<int, int> locking_pipes;                       // by mutex id
  std::set<std::pair<int64_t, int64_t>> exposed_tensors;  // byte ranges of UB that GetPhyAddr has pointed into
  std::vector<uint8_t> memories[MEMORY_COUNT];
  std::vector<uint8_t>* shared_ub = nullptr;  // on an AIC, that of the AIV that it last wrote to

  int member() const { return kind == Kind::AIC ? 0 : 1 + sub_block; }
};

inline thread_local Core* current_core = nullptr;

[[noreturn]] inline void fail(const std::string& message) {
  std::fflush(stdout);
  if (const Core* at = current_core) {
    const char* kind = at->kind == Kind::AIC ? "AIC" : at->kind == Kind::AIV ? "AIV" : "core";
    std::fprintf(stderr, "%s %d: %s: ", kind, static_cast<int>(at->block), at->call);
  }
  std::fprintf(stderr, "%s\n", message.c_str());
  std::abort();
}

inline void require(bool holds, const char* message) {
  if (!holds) fail(message);
}

inline void require_range(const char* what, int64_t value, int64_t low, int64_t high) {
  using std::to_string;
  if (value < low || value > high)
    fail(std::string(what) + " is " + to_string(value) + ", outside " + to_string(low) + ".." + to_string(high));
}

inline void require_multiple(const char* what, int64_t value, int64_t unit) {
  if (value % unit != 0)
    fail(std::string(what) + " is " + std::to_string(value) + ", not a multiple of " + std::to_string(unit));
}

inline Core& core() {
  require(current_core != nullptr, "Ascend C was called outside model::launch");
  return *current_core;
}

inline uint8_t* contents_of(Memory memory) {
  Core& at = core();
  std::vector<uint8_t>& contents = memory == UB && at.shared_ub ? *at.shared_ub : at.memories[memory];
  if (contents.empty()) contents.assign(MEMORIES[memory].size, 0xFF);
  return contents.data();
}

// Starts a call to an `__aicore__` function.
inline Core& begin_scalar(const char* call) {
  Core& at = core();
  at.call = call;
  require(!at.is_in_vector_function, "a vector function cannot call this");
  return at;
}

// Starts an instruction that only a core of `kind` has.
inline Core& begin(const char* call, Kind kind = Kind::EITHER) {
  Core& at = begin_scalar(call);
  require(at.is_initialised, "InitSocState must come first");
  if (at.kind == Kind::EITHER) at.kind = kind;
  require(kind == Kind::EITHER || kind == at.kind, "this kind of core does not have the instruction");
  return at;
}

// A parameter whose real type is T. A plain T would wrap an over-large argument before the model could see it.
template <class T>
class Field {
 public:
  template <class Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
  Field(Integer value) : value_(static_cast<T>(value)) {
    const auto wide = static_cast<int64_t>(value);
    if (wide == static_cast<int64_t>(value_)) return;
    core().call = "parameter";
    const char* unit = std::is_signed_v<T> ? " signed bits" : " unsigned bits";
    fail(std::to_string(wide) + " does not fit in " + std::to_string(8 * sizeof(T)) + unit);
  }
  operator T() const { return value_; }

 private:
  T value_;
};

using U8 = Field<uint8_t>;
using U16 = Field<uint16_t>;
using U32 = Field<uint32_t>;

template <class OnA2, class On950>
using ByChip = std::conditional_t<IS_950, On950, OnA2>;

template <class T>
T load(const void* from) {
  T value;
  std::memcpy(static_cast<void*>(&value), from, sizeof(T));
  return value;
}

template <class T>
void store(void* to, const T& value) {
  std::memcpy(to, &value, sizeof(T));
}

}  // namespace AscendC::model
