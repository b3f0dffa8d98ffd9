// Holds two libraries to the promises of their C interface. `first` has embedded parameters, `second` separate ones.
// The working folder has x.bin, first.bin, second.bin, params.safetensors and foreign.safetensors.
#include <dirent.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "first.h"
#include "second.h"

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), _exit(1)))

extern "C" __attribute__((weak)) int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void *, size_t),
                                                                               void (*)(const volatile void *));

static std::string read(const std::string &path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

// Kernels are not instrumented, so a page that faults follows each of their buffers.
static char *fenced(size_t bytes) {
  size_t page = sysconf(_SC_PAGESIZE), room = (bytes + page - 1) / page * page;
  char *start = (char *)mmap(nullptr, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(start != MAP_FAILED && !mprotect(start + page, room, PROT_READ | PROT_WRITE));
  return start + page + room - bytes;
}

struct Buffers {
  std::string expected;
  const void *inputs[1];
  void *outputs[1];

  explicit Buffers(const char *answers) : expected(read(answers)) {
    std::string x = read("x.bin");
    inputs[0] = memcpy(fenced(x.size()), x.data(), x.size());
    outputs[0] = fenced(expected.size());
  }

  void check() {
    for (size_t i = 0; i < expected.size() / 4; i++)
      CHECK(std::fabs(((float *)outputs[0])[i] - ((const float *)expected.data())[i]) < 1e-3);
    memset(outputs[0], 0, expected.size());
  }
};

static void several_instances_of_both_from_several_threads() {
  std::vector<std::thread> callers;
  for (int threads = 1; threads <= 4; threads++)
    callers.emplace_back([threads] {
      first_options options = {};
      options.threads = threads;
      options.arena = fenced(options.arena_bytes = FIRST_ARENA_BYTES);
      first_model *first;
      second_model *second;
      CHECK(!first_open(&first, &options) && !second_open(&second, nullptr));
      Buffers one("first.bin"), two("second.bin");
      for (int run = 0; run < 20; run++) {
        CHECK(!first_run(first, one.inputs, one.outputs) && !second_run(second, two.inputs, two.outputs));
        one.check(), two.check();
      }
      first_close(first), second_close(second);
    });
  for (auto &caller : callers) caller.join();
}

static void one_instance_from_two_threads_is_right_or_busy(first_model *model) {
  auto call = [model] {
    Buffers own("first.bin");
    for (int done = 0; done < 20;) {
      int code = first_run(model, own.inputs, own.outputs);
      CHECK(!code || code == FIRST_ERROR_BUSY);
      if (!code) own.check(), done++;
    }
  };
  std::thread other(call);
  call(), other.join();
}

static void mistakes_are_codes(first_model *model) {
  Buffers buffers("first.bin");
  first_model *other = model;
  first_options options = {};
  options.arena = fenced(options.arena_bytes = FIRST_ARENA_BYTES - 1);
  CHECK(first_open(&other, &options) == FIRST_ERROR_ARENA && !other);
  options = {}, options.threads = -1;
  CHECK(first_open(&other, &options) == FIRST_ERROR_OPTIONS);
  options = {}, options.params_path = "params.safetensors";
  CHECK(first_open(&other, &options) == FIRST_ERROR_OPTIONS);
  CHECK(first_open(nullptr, nullptr) == FIRST_ERROR_NULL);

  void *none[] = {nullptr}, *odd[] = {(char *)buffers.outputs[0] - 1}, *same[] = {(void *)buffers.inputs[0]};
  CHECK(first_run(nullptr, buffers.inputs, buffers.outputs) == FIRST_ERROR_NULL);
  CHECK(first_run(model, nullptr, buffers.outputs) == FIRST_ERROR_NULL);
  CHECK(first_run(model, buffers.inputs, none) == FIRST_ERROR_NULL);
  CHECK(first_run(model, buffers.inputs, odd) == FIRST_ERROR_ALIGNMENT);
  CHECK(first_run(model, buffers.inputs, same) == FIRST_ERROR_OVERLAP);
  CHECK(!first_input(1) && !first_output(-1) && !strcmp(first_output(0)->dtype, "float32"));
  for (int code = -1; code < 100; code++) CHECK(*first_error(code));
  first_close(nullptr);
}

static int open_with(const char *path, const std::string &bytes = "") {
  std::vector<char> exact(bytes.begin(), bytes.end());
  second_options options = {};
  options.threads = 1, options.params_path = path, options.params_data = exact.data(), options.params_bytes = exact.size();
  second_model *model;
  int code = second_open(&model, &options);
  second_close(model);
  return code;
}

static void wrong_parameters_are_codes() {
  CHECK(open_with("missing") == SECOND_ERROR_PARAMS_UNREADABLE);
  CHECK(open_with("x.bin") == SECOND_ERROR_PARAMS_DAMAGED);
  CHECK(open_with("foreign.safetensors") == SECOND_ERROR_PARAMS_FOREIGN);
  std::string whole = read("params.safetensors");
  size_t header = 8 + *(const uint64_t *)whole.data();
  CHECK(!open_with(nullptr, whole));
  for (size_t length = 1; length < whole.size(); length += length < header + 8 ? 1 : 9973)
    CHECK(open_with(nullptr, whole.substr(0, length)) == SECOND_ERROR_PARAMS_DAMAGED);
  std::mt19937 random(0);
  int refused = 0;
  for (int trial = 0; trial < 500; trial++) {
    std::string spoiled = whole;
    spoiled[random() % header] = "{}[]\",:\\019 \xff"[random() % 14];
    refused += open_with(nullptr, spoiled) != 0;
  }
  CHECK(refused > 400);
}

static void a_run_allocates_nothing(first_model *model) {
  static std::atomic<int> allocations;
  Buffers buffers("first.bin");
  if (!__sanitizer_install_malloc_and_free_hooks) return;
  __sanitizer_install_malloc_and_free_hooks([](const volatile void *, size_t) { allocations++; }, [](const volatile void *) {});
  CHECK(!first_run(model, buffers.inputs, buffers.outputs) && !allocations);
  CHECK(!read("x.bin").empty() && allocations);
}

static void idle_workers_sleep_unpinned_and_take_no_signals(int workers) {
  auto field = [](const std::string &status, const char *name) {
    size_t start = status.find(name);
    return status.substr(start, status.find('\n', start) - start);
  };
  std::string own = read("/proc/self/status");
  CHECK(field(own, "SigBlk") == "SigBlk:\t0000000000000000");
  DIR *tasks = opendir("/proc/self/task");
  while (dirent *task = readdir(tasks)) {
    if (!atoi(task->d_name) || atoi(task->d_name) == getpid()) continue;
    std::string status;
    do status = read(std::string("/proc/self/task/") + task->d_name + "/status");
    while (field(status, "State").find("sleeping") == std::string::npos);
    CHECK(field(status, "Cpus_allowed:") == field(own, "Cpus_allowed:"));
    CHECK(field(status, "SigBlk") != field(own, "SigBlk"));
    workers--;
  }
  closedir(tasks);
  CHECK(!workers);
}

static void a_forked_child_goes_on(first_model *model) {
  Buffers buffers("first.bin");
  if (!fork()) {
    CHECK(!first_run(model, buffers.inputs, buffers.outputs));
    buffers.check(), first_close(model), _exit(0);
  }
  int status;
  CHECK(wait(&status) > 0 && !status);
}

int main() {
  first_options options = {};
  options.threads = 3;
  first_model *model;
  CHECK(!first_open(&model, &options));
  mistakes_are_codes(model);
#if !defined(__SANITIZE_THREAD__) && !defined(__SANITIZE_ADDRESS__)  // They have threads and locks of their own.
  idle_workers_sleep_unpinned_and_take_no_signals(2);
  a_forked_child_goes_on(model);
#endif
  one_instance_from_two_threads_is_right_or_busy(model);
  several_instances_of_both_from_several_threads();
  wrong_parameters_are_codes();
  a_run_allocates_nothing(model);
  first_close(model);
  puts("both are right");
}
