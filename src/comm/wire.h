#pragma once

// Values as bytes, between processes of one build. A struct that is not trivially copyable needs a
// function `auto fields(T&)` that ties its members.

#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "core/error.h"

namespace nybble::wire {

template <typename T>
concept Plain = std::is_trivially_copyable_v<T>;

template <typename T>
concept Sequence = requires(T values) { values.resize(0); };

template <typename T>
concept Table = requires { typename T::mapped_type; };

template <typename T>
concept Tuple = requires { std::tuple_size<T>::value; };

template <typename T>
void put(std::string& bytes, const T& value) {
  if constexpr (Tuple<T>) {
    std::apply([&](const auto&... members) { (put(bytes, members), ...); }, value);
  } else if constexpr (Plain<T>) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(T));
  } else if constexpr (Table<T>) {
    using Entry = std::pair<typename T::key_type, typename T::mapped_type>;
    put(bytes, std::vector<Entry>(value.begin(), value.end()));
  } else if constexpr (Sequence<T>) {
    put(bytes, value.size());
    if constexpr (std::is_arithmetic_v<typename T::value_type>) {
      bytes.append(reinterpret_cast<const char*>(value.data()), value.size() * sizeof(value[0]));
    } else {
      for (const auto& element : value) {
        put(bytes, element);
      }
    }
  } else {
    put(bytes, fields(const_cast<T&>(value)));
  }
}

inline void take_bytes(std::string_view& bytes, void* to, size_t count) {
  require(count <= bytes.size(), "a message between ranks is cut short");
  bytes.remove_prefix(bytes.copy(static_cast<char*>(to), count));
}

template <typename T>
void take(std::string_view& bytes, T& value) {
  if constexpr (Tuple<T>) {
    std::apply([&](auto&... members) { (take(bytes, members), ...); }, value);
  } else if constexpr (Plain<T>) {
    take_bytes(bytes, &value, sizeof(T));
  } else if constexpr (Table<T>) {
    std::vector<std::pair<typename T::key_type, typename T::mapped_type>> entries;
    take(bytes, entries);
    value = T(entries.begin(), entries.end());
  } else if constexpr (Sequence<T>) {
    size_t size = 0;
    take(bytes, size);
    require(size <= bytes.size(), "a message between ranks is cut short");
    value.resize(size);
    if constexpr (std::is_arithmetic_v<typename T::value_type>) {
      take_bytes(bytes, value.data(), size * sizeof(value[0]));
    } else {
      for (auto& element : value) {
        take(bytes, element);
      }
    }
  } else {
    auto members = fields(value);
    take(bytes, members);
  }
}

template <typename T>
std::string pack(const T& value) {
  std::string bytes;
  put(bytes, value);
  return bytes;
}

template <typename T>
T unpack(std::string_view bytes) {
  T value{};
  take(bytes, value);
  require(bytes.empty(), "a message between ranks has ", bytes.size(), " bytes too many");
  return value;
}

}  // namespace nybble::wire
