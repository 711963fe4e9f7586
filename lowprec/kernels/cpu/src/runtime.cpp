#include "runtime.h"

Runtime runtime;

EXPORT int lowprec_init(void* parallel_for, void* get_num_threads, i64 vnni) {
  runtime = {(decltype(runtime.parallel_for))parallel_for, (decltype(runtime.get_num_threads))get_num_threads, vnni != 0};
  return OK;
}

void* scratch(i64 bytes, ArenaName name) {
  static thread_local struct Arena {
    void* memory = nullptr;
    i64 size = -1;
    ~Arena() { free(memory); }
  } arenas[2];
  Arena& arena = arenas[name];
  if (bytes > arena.size) {
    free(arena.memory);
    arena.memory = malloc(bytes + 64);
    arena.size = arena.memory ? bytes : -1;
  }
  return (void*)round_up((i64)arena.memory, 64);
}
