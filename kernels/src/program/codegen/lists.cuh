// The functions of lists of numbers.
#pragma once
#include "cell.cuh"
#include "list.cuh"

template <class T> INLINE Cell<T> element_at(Cell<List> a, u64 index) {
    bool is_there = index < a.value.length && a.value.has(index, sizeof(T));
    return {is_there ? a.value.at<T>(index) : T(), is_there, a.fault};
}

// Of a list that must have `width` of them.
template <class T> INLINE Cell<T> element(Cell<List> a, u32 index, u32 width) {
    Cell<T> found = element_at<T>(a, index);
    return {found.value, found.valid, a.fault || (a.valid && a.value.length != width)};
}

// Positions count from 1, or back from -1.
template <class T> INLINE Cell<T> array_element(Cell<List> a, Cell<i64> position) {
    return element_at<T>(from(a.value, a, position),
                         !position.valid ? ~0ull : u64(position.value) + (position.value < 0 ? a.value.length : ~0ull));
}
