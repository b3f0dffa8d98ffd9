/* Stands in for libcuda.so.1. It holds each call to the rules in NVIDIA's "CUDA Driver API", and aborts on a breach.
 *
 * Work waits in its stream until something needs it, so a missing wait gives wrong results. Device memory starts as
 * NaN, ends at a fence, and cannot be touched by the host. The environment describes the machine:
 *
 *   GPU_ARCHITECTURE  such as 80. Without it there is no GPU
 *   GPU_DRIVER        the version of CUDA, such as 12090
 *   GPU_KERNELS       the next module's kernels, compiled for this processor
 *   GPU_MOST_BLOCKS   runs no more blocks than this, which kernels must take as they take any other grid
 *   GPU_FAILS         NAME:N:RESULT, for the N-th call from now of a function, or with * of any that may fail
 *   GPU_LOG           a file to append each call's name to */
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "kernels.h"
#include "threads.h"

using Work = std::function<void()>;
using Handle = void *;

namespace {

enum { NO_DEVICE = 100, INVALID_CONTEXT = 201, NO_BINARY = 209, OLD_PTX = 222, NOT_FOUND = 500 };
constexpr size_t PAGE = 4096;

struct Stream {
  std::deque<Work> waiting;
  size_t finished = 0;
  bool is_capturing = false;
  std::vector<Work> captured;

  void finish(size_t count) {
    while (finished < count) {
      Work work = std::move(waiting.front());
      waiting.pop_front(), finished++, work();
    }
  }
  size_t length() const { return finished + waiting.size(); }
};
struct Event {
  Stream *stream = nullptr;
  size_t length = 0;
};
struct Module {
  std::string image;
  void *kernels;
};
struct Block {
  char *pages;
  size_t page_bytes, bytes;
};

bool is_initialized;
int context, retained;
thread_local int pushed;
Stream default_stream;
std::map<Handle, std::string> kinds;
std::map<uint64_t, Block> memory;
std::vector<Stream *> streams = {&default_stream};

int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

void insist(bool holds, const char *rule) {
  if (!holds) violate(rule);
}

template <class T> Handle made(T *object, const char *kind) { return kinds[object] = kind, object; }

template <class T> T &living(Handle handle, const char *kind) {
  insist(kinds.count(handle) && kinds[handle] == kind, "a handle is of another kind, or was destroyed");
  return *(T *)handle;
}

int destroyed(Handle handle, const char *kind) { return living<char>(handle, kind), kinds.erase(handle), 0; }
Stream &stream_of(Handle handle) { return handle ? living<Stream>(handle, "stream") : default_stream; }

bool is_on_device(uint64_t address, size_t bytes) {
  auto after = memory.upper_bound(address);
  return after != memory.begin() && (--after, address + bytes <= after->first + after->second.bytes);
}

bool is_capturing() {
  return std::any_of(streams.begin(), streams.end(), [](Stream *stream) { return stream->is_capturing; });
}

void protect(int access) {
  for (auto &[address, block] : memory) mprotect(block.pages, block.page_bytes, access);
}

int wait_for(Stream &stream, size_t length) {
  insist(!is_capturing(), "nothing is waited for during a capture");
  protect(PROT_READ | PROT_WRITE), stream.finish(length), protect(PROT_NONE);
  return 0;
}

int enqueue(Handle handle, Work work) {
  Stream &stream = stream_of(handle);
  insist(stream.is_capturing || !is_capturing(), "work during a capture goes to the captured stream");
  stream.is_capturing ? stream.captured.push_back(work) : stream.waiting.push_back(work);
  return 0;
}

int copy(Handle stream, void *to, const void *from, size_t bytes, bool uploads) {
  insist(is_on_device((uint64_t)(uploads ? to : from), bytes), "a copy lies within one allocation");
  insist(!is_on_device((uint64_t)(uploads ? from : to), 1), "a copy's other end is on the host");
  insist(!stream_of(stream).is_capturing, "pageable memory is not copied during a capture");
  return enqueue(stream, [=] { memcpy(to, from, bytes); });
}

/* Logs a call, and gives the result that it is to fail with. Undoing things never fails. */
int begin(const std::string &name, bool needs_context) {
  if (FILE *log = getenv("GPU_LOG") ? fopen(getenv("GPU_LOG"), "a") : nullptr) fprintf(log, "%s\n", name.c_str()), fclose(log);
  insist(is_initialized || name == "cuInit" || name == "cuDriverGetVersion", "cuInit comes first");
  insist(pushed || !needs_context, "this call needs a current context");
  static std::string last;
  static int calls;
  const std::string wanted = getenv("GPU_FAILS") ? getenv("GPU_FAILS") : "";
  if (wanted != last) last = wanted, calls = 0;
  char which[64];
  int number, result;
  if (sscanf(wanted.c_str(), "%63[^:]:%d:%d", which, &number, &result) != 3) return 0;
  bool undoes = false;
  for (const char *word : {"Destroy", "Free", "Unload", "Release", "Pop", "Synchronize", "EndCapture", "CtxGetDevice"})
    undoes |= name.find(word) != name.npos;
  return (name == which || (*which == '*' && !undoes)) && ++calls == number ? result : 0;
}

} // namespace

#define ANYWHERE if (int result = begin(__func__, false)) return result
#define IN_CONTEXT if (int result = begin(__func__, true)) return result

extern "C" {

void violate(const char *rule) { fprintf(stderr, "a rule of CUDA is broken: %s\n", rule), abort(); }

/* For tests: how many things have been made and not given back. */
int things_held() { return kinds.size() + memory.size() + retained + pushed; }

int cuInit(unsigned flags) {
  ANYWHERE;
  insist(!flags, "cuInit takes 0");
  return getenv("GPU_ARCHITECTURE") ? (is_initialized = true, 0) : NO_DEVICE;
}

int cuDriverGetVersion(int *version) {
  ANYWHERE;
  return *version = setting("GPU_DRIVER", 12090), 0;
}

int cuGetErrorString(int result, const char **text) { return *text = "the driver's own words", 0; }

int cuDeviceGet(int *device, int ordinal) {
  ANYWHERE;
  return *device = ordinal, 0;
}

int cuDeviceGetName(char *name, int length, int device) {
  ANYWHERE;
  return snprintf(name, length, "a stand-in"), 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  ANYWHERE;
  insist(attribute == 75 || attribute == 76, "the stand-in knows only the compute capability");
  return *value = attribute == 75 ? setting("GPU_ARCHITECTURE", 0) / 10 : setting("GPU_ARCHITECTURE", 0) % 10, 0;
}

int cuDevicePrimaryCtxRetain(Handle *handle, int device) {
  ANYWHERE;
  return retained++, *handle = &context, 0;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
  ANYWHERE;
  return insist(retained-- > 0, "a context is released as often as it was retained"), 0;
}

int cuCtxGetDevice(int *device) {
  ANYWHERE;
  return pushed ? *device = 0 : INVALID_CONTEXT;
}

int cuCtxPushCurrent_v2(Handle handle) {
  ANYWHERE;
  return insist(handle == &context && retained, "only a retained context is pushed"), pushed++, 0;
}

int cuCtxPopCurrent_v2(Handle *handle) {
  IN_CONTEXT;
  return pushed--, *handle = &context, 0;
}

/* A cubin runs on its own major version, from its minor one on. PTX needs a driver that knows its version. */
int cuModuleLoadData(Handle *handle, const char *image) {
  IN_CONTEXT;
  const int own = setting("GPU_ARCHITECTURE", 0);
  size_t bytes = strlen(image);
  if (!memcmp(image, ELFMAG, SELFMAG)) {
    const auto header = (const Elf64_Ehdr *)image;
    const int built = header->e_flags & 0xff;
    insist(header->e_machine == EM_CUDA, "a cubin is for NVIDIA's processors");
    if (built / 10 != own / 10 || built > own) return NO_BINARY;
    bytes = std::max(header->e_shoff, header->e_phoff);
  } else {
    insist(strstr(image, ".target sm_") && atoi(strstr(image, ".target sm_") + 11) <= own, "PTX is for this GPU");
    if (setting("GPU_DRIVER", 12090) < atoi(strstr(image, "release ") + 8) * 1000 + atoi(strstr(image, "release ") + 11) * 10)
      return OLD_PTX;
  }
  void *kernels = dlopen(getenv("GPU_KERNELS"), RTLD_NOW);
  insist(kernels, dlerror());
  return *handle = made(new Module{{image, bytes}, kernels}, "module"), 0;
}

int cuModuleGetFunction(Handle *handle, Handle given, const char *name) {
  IN_CONTEXT;
  Module &module = living<Module>(given, "module");
  const auto kernel = (const Kernel *)dlsym(module.kernels, (std::string("about_") + name).c_str());
  if (!kernel || module.image.find(name) == module.image.npos) return NOT_FOUND;
  return *handle = new std::pair(kernel, &module), 0;
}

int cuModuleUnload(Handle module) {
  IN_CONTEXT;
  return destroyed(module, "module");
}

int cuMemAlloc_v2(uint64_t *address, size_t bytes) {
  IN_CONTEXT;
  insist(bytes && !is_capturing(), "an allocation is not empty, and not made during a capture");
  const size_t room = (bytes + 255) / 256 * 256, page_bytes = (room + PAGE - 1) / PAGE * PAGE;
  char *pages = (char *)mmap(nullptr, page_bytes + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + PAGE;
  mprotect(pages, page_bytes, PROT_WRITE), memset(pages, 0xff, page_bytes), mprotect(pages, page_bytes, PROT_NONE);
  memory[*address = (uint64_t)pages + page_bytes - room] = {pages, page_bytes, bytes};
  return 0;
}

/* The pages stay fenced, so work that is still waiting for them crashes. */
int cuMemFree_v2(uint64_t address) {
  IN_CONTEXT;
  insist(memory.count(address), "only an allocation is freed, and only once");
  madvise(memory[address].pages, memory[address].page_bytes, MADV_DONTNEED);
  return memory.erase(address), 0;
}

int cuMemcpyHtoDAsync_v2(uint64_t to, const void *from, size_t bytes, Handle stream) {
  IN_CONTEXT;
  return copy(stream, (void *)to, from, bytes, true);
}

int cuMemcpyDtoHAsync_v2(void *to, uint64_t from, size_t bytes, Handle stream) {
  IN_CONTEXT;
  return copy(stream, to, (void *)from, bytes, false);
}

int cuMemsetD8Async(uint64_t address, unsigned char value, size_t bytes, Handle stream) {
  IN_CONTEXT;
  insist(is_on_device(address, bytes), "what is set lies within one allocation");
  return enqueue(stream, [=] { memset((void *)address, value, bytes); });
}

int cuStreamCreate(Handle *handle, unsigned flags) {
  IN_CONTEXT;
  insist(flags == 1, "the stand-in has only streams that do not wait for the default one");
  return *handle = made(streams.emplace_back(new Stream), "stream"), 0;
}

int cuStreamSynchronize(Handle stream) {
  IN_CONTEXT;
  return wait_for(stream_of(stream), stream_of(stream).length());
}

int cuStreamDestroy_v2(Handle stream) {
  IN_CONTEXT;
  insist(!stream_of(stream).is_capturing, "a capture is ended");
  return destroyed(stream, "stream");
}

int cuEventCreate(Handle *handle, unsigned flags) {
  IN_CONTEXT;
  return *handle = made(new Event, "event"), 0;
}

int cuEventRecord(Handle event, Handle stream) {
  IN_CONTEXT;
  insist(!is_capturing(), "an event that outlives a graph is not recorded in it");
  return living<Event>(event, "event") = {&stream_of(stream), stream_of(stream).length()}, 0;
}

/* An event that was never recorded stands for no work. */
int cuStreamWaitEvent(Handle stream, Handle handle, unsigned flags) {
  IN_CONTEXT;
  insist(!is_capturing(), "a capture does not wait for an event outside it");
  const Event event = living<Event>(handle, "event");
  return enqueue(stream, [=] { event.stream ? event.stream->finish(event.length) : void(); });
}

int cuEventSynchronize(Handle handle) {
  IN_CONTEXT;
  const Event event = living<Event>(handle, "event");
  return event.stream ? wait_for(*event.stream, event.length) : 0;
}

int cuEventDestroy_v2(Handle event) {
  IN_CONTEXT;
  return destroyed(event, "event");
}

/* The arguments are copied at once. Every other launch runs its blocks and threads in reverse. */
int cuLaunchKernel(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                   unsigned block_z, unsigned shared_bytes, Handle stream, void **arguments, void **extra) {
  IN_CONTEXT;
  const Kernel *kernel;
  Module *module;
  std::tie(kernel, module) = *(std::pair<const Kernel *, Module *> *)function;
  insist(grid_x && grid_x < 1u << 31 && grid_y == 1 && grid_z == 1, "a grid is one row of 1 to 2^31 - 1 blocks");
  insist(block_x && block_x <= std::min(1024u, kernel->most_threads), "a block is within its launch bounds");
  insist(block_y == 1 && block_z == 1 && !shared_bytes && !extra, "the stand-in has only plain launches");
  insist(kernel->parameters * 8 <= 4096, "a kernel's parameters take at most 4 KB");
  std::vector<uint64_t> values;
  for (unsigned i = 0; i < kernel->parameters; i++) values.push_back(*(uint64_t *)arguments[i]);
  return enqueue(stream, [=] {
    static bool backwards;
    const unsigned blocks = std::min<unsigned>(grid_x, setting("GPU_MOST_BLOCKS", grid_x));
    living<Module>(module, "module"), backwards ^= 1;
    for (unsigned i = 0; i < blocks; i++)
      run_block(kernel, values.data(), backwards ? blocks - 1 - i : i, blocks, block_x, backwards);
  });
}

int cuStreamBeginCapture_v2(Handle handle, int mode) {
  IN_CONTEXT;
  insist(handle && !is_capturing(), "the default stream is not captured, nor any twice");
  insist(mode == 1, "a capture leaves other threads free");
  return stream_of(handle).is_capturing = true, 0;
}

int cuStreamEndCapture(Handle handle, Handle *graph) {
  IN_CONTEXT;
  Stream &stream = stream_of(handle);
  insist(stream.is_capturing, "a capture ends on the stream where it began");
  stream.is_capturing = false;
  return *graph = made(new std::vector<Work>(std::move(stream.captured)), "graph"), 0;
}

int cuGraphInstantiateWithFlags(Handle *handle, Handle graph, unsigned long long flags) {
  IN_CONTEXT;
  return *handle = made(new std::vector<Work>(living<std::vector<Work>>(graph, "graph")), "executable"), 0;
}

int cuGraphLaunch(Handle executable, Handle stream) {
  IN_CONTEXT;
  insist(!is_capturing(), "a graph is not launched during a capture");
  for (const Work &work : living<std::vector<Work>>(executable, "executable")) enqueue(stream, work);
  return 0;
}

int cuGraphDestroy(Handle graph) {
  IN_CONTEXT;
  return destroyed(graph, "graph");
}

int cuGraphExecDestroy(Handle executable) {
  IN_CONTEXT;
  return destroyed(executable, "executable");
}
}
