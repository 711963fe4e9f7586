// Threads and scratch memory. Entry points take only pointers, i64 and double, and return a Status.
#pragma once
#include <stdlib.h>

#include "vec.h"

#if defined(_WIN32)
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

enum Status { OK = 0, OUT_OF_MEMORY = 1, UNKNOWN_KIND = 2 };

// torch's own pool, handed over by lowprec_init: a second pool would fight it for the cores.
struct Runtime {
  int32_t (*parallel_for)(i64 begin, i64 end, i64 grain, void (*)(i64, i64, void*), void* context);
  int32_t (*get_num_threads)(uint32_t* count);
  bool vnni;
};
extern Runtime runtime;

INLINE i64 thread_count() {
  uint32_t count = 1;
  if (runtime.get_num_threads) runtime.get_num_threads(&count);
  return count;
}

// Calls body(task, worker) for each task, with worker < thread_count(). Workers take the next task as they
// finish, so results must not depend on which worker ran what.
template <class Body> static void parallel(i64 tasks, Body body) {
  struct Job {
    Body& body;
    i64 tasks, next;
  } job{body, tasks, 0};
  auto work = [](i64 worker, i64, void* context) {
    Job& job = *(Job*)context;
    for (i64 task; (task = __atomic_fetch_add(&job.next, 1, __ATOMIC_RELAXED)) < job.tasks;) job.body(task, worker);
  };
  i64 workers = lesser(tasks, thread_count());
  if (workers > 1) runtime.parallel_for(0, workers, 1, work, &job);
  else work(0, 1, &job);
}

// Calls body(begin, end) over [0, count) in pieces of `grain`, the same pieces at any thread count.
template <class Body> INLINE void parallel_ranges(i64 count, i64 grain, Body body) {
  parallel(ceil_div(count, grain), [&](i64 task, i64) { body(task * grain, lesser(count, (task + 1) * grain)); });
}

// Calls body(begin, end, worker) over [0, count) in pieces of at most `largest`, smaller as less remains.
template <class Body> INLINE void parallel_shrinking(i64 count, i64 largest, Body body) {
  const i64 threads = thread_count();
  i64 next = 0;
  parallel(lesser(count, threads), [&](i64, i64 worker) {
    for (;;) {
      const i64 share = (count - __atomic_load_n(&next, __ATOMIC_RELAXED)) / (2 * threads - 1);
      const i64 size = greater<i64>(1, lesser(share, largest));
      const i64 begin = __atomic_fetch_add(&next, size, __ATOMIC_RELAXED);
      if (begin >= count) return;
      body(begin, lesser(count, begin + size), worker);
    }
  });
}

constexpr i64 ELEMENT_GRAIN = 1 << 15;
INLINE i64 row_grain(i64 width) { return ceil_div(ELEMENT_GRAIN, greater<i64>(width, 1)); }

// Aligned memory that is valid until the calling thread next asks for some, or null. It is kept between
// calls because fresh pages cost more than packing into them does.
// A kernel that calls others takes its own from the OUTER arena.
enum ArenaName { INNER, OUTER };
void* scratch(i64 bytes, ArenaName name = INNER);
