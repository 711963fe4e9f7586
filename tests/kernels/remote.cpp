// Calls a kernel library's entry points for foreign.py, in an emulator that has no Python.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static int64_t number() {
  int64_t value;
  if (fread(&value, 8, 1, stdin) != 1) exit(1);
  return value;
}

#define EIGHT(a, i) a[i], a[i + 1], a[i + 2], a[i + 3], a[i + 4], a[i + 5], a[i + 6], a[i + 7]

int main(int, char** argv) {
  void* library = dlopen(argv[1], RTLD_NOW);
  for (char name[64]; library && fread(name, 64, 1, stdin) == 1; fflush(stdout)) {
    const int64_t buffer_count = number(), argument_count = number();
    char* buffers[2048];
    int64_t sizes[2048], addresses[2048], *address = addresses, integers[32] = {}, *integer = integers;
    double reals[8] = {}, *real = reals;
    for (int i = 0; i < buffer_count; i++) {
      buffers[i] = (char*)aligned_alloc(64, ((sizes[i] = number()) + 63) / 64 * 64);
      if (fread(buffers[i], 1, sizes[i], stdin) != (size_t)sizes[i]) return 1;
    }
    for (int i = 0; i < argument_count; i++) {
      const int64_t kind = number(), value = number();
      if (kind == -2) __builtin_memcpy(real++, &value, 8);
      else *integer++ = kind == -3 ? (int64_t)address : value + (kind < 0 ? 0 : (int64_t)buffers[kind]);
      for (int j = 0; kind == -3 && j < value; j++) {
        const int64_t buffer = number();
        *address++ = number() + (buffer < 0 ? 0 : (int64_t)buffers[buffer]);
      }
    }
    // Linux passes integers and doubles in separate registers, so one call fits every entry point.
    const int64_t status = ((int (*)(...))dlsym(library, name))(EIGHT(reals, 0), EIGHT(integers, 0), EIGHT(integers, 8),
                                                              EIGHT(integers, 16), EIGHT(integers, 24));
    fwrite(&status, 8, 1, stdout);
    for (int i = 0; i < buffer_count; i++) fwrite(buffers[i], 1, sizes[i], stdout), free(buffers[i]);
  }
  return !library;
}
