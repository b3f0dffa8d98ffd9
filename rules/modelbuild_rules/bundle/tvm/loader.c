/* Drives TVM's Relax virtual machine through the C interface of tvm-ffi. */
#define _GNU_SOURCE
#include "loader.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

#ifdef __aarch64__
#include <sys/auxv.h>
#else
#include <cpuid.h>
#endif

enum { POOLED_ALLOCATOR = 2, SHARE_THESE_CORES = -3, TENSOR_ALIGNMENT = 64 };

struct mb_model {
  const mb_signature *signature;
  TVMFFIAny library, machine, main;
  /* Those of `main`: the inputs, then the transformed parameters. */
  TVMFFIAny *arguments;
  int argument_count;
};

static _Thread_local char last_error[2048];

const char *mb_error(void) { return last_error; }

static int fail(const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(last_error, sizeof last_error, format, values);
  va_end(values);
  return -1;
}

/* ---- The processor ---- */

static int lacks(const char *instruction_set) {
#ifdef __aarch64__
  unsigned long first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
  const struct { const char *name; unsigned long word; int bit; } known[] = {
      {"fullfp16", first, 10}, {"rdm", first, 12},  {"dotprod", first, 20}, {"sve", first, 22},
      {"fp16fml", first, 23},  {"sve2", second, 1}, {"i8mm", second, 13},   {"bf16", second, 14}};
#else
  unsigned basic[4] = {0}, first[4] = {0}, second[4] = {0};
  __get_cpuid(1, basic, basic + 1, basic + 2, basic + 3);
  __get_cpuid_count(7, 0, first, first + 1, first + 2, first + 3);
  __get_cpuid_count(7, 1, second, second + 1, second + 2, second + 3);
  const struct { const char *name; unsigned word; int bit; } known[] = {
      {"fma", basic[2], 12},       {"avx", basic[2], 28},        {"f16c", basic[2], 29},
      {"avx2", first[1], 5},       {"avx512f", first[1], 16},    {"avx512bw", first[1], 30},
      {"avx512vbmi", first[2], 1}, {"avx512vnni", first[2], 11}, {"avx512fp16", first[3], 23},
      {"avxvnni", second[0], 4},   {"avx512bf16", second[0], 5}};
#endif
  for (size_t i = 0; i < sizeof known / sizeof *known; i++)
    if (!strcmp(known[i].name, instruction_set)) return !(known[i].word >> known[i].bit & 1);
  return 0;
}

/* ---- Values and calls ---- */

static TVMFFIAny integer(int64_t value) { return (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = value}; }

static TVMFFIAny text(const char *value) { return (TVMFFIAny){.type_index = kTVMFFIRawStr, .v_c_str = value}; }

static void release(TVMFFIAny *value) {
  if (value->type_index >= kTVMFFIStaticObjectBegin) TVMFFIObjectDecRef(value->v_obj);
  *value = (TVMFFIAny){0};
}

static void release_all(TVMFFIAny *values, int count) {
  for (int i = 0; i < count; i++) release(&values[i]);
  free(values);
}

/* The C interface puts an object's contents directly after its header. */
static void *contents(void *object) { return (char *)object + sizeof(TVMFFIObject); }

static int fail_as_tvm_did(void) {
  TVMFFIObjectHandle error = NULL;
  TVMFFIErrorMoveFromRaised(&error);
  if (!error) return fail("TVM failed without a message");
  const TVMFFIErrorCell *cell = contents(error);
  fail("%.*s", (int)cell->message.size, cell->message.data);
  TVMFFIObjectDecRef(error);
  return -1;
}

static int call(TVMFFIObjectHandle function, TVMFFIAny *arguments, int count, TVMFFIAny *result) {
  TVMFFIAny returned = {0};
  if (TVMFFIFunctionCall(function, arguments, count, &returned)) return fail_as_tvm_did();
  if (result) *result = returned;
  else release(&returned);
  return 0;
}

static int call_global(const char *name, TVMFFIAny *arguments, int count, TVMFFIAny *result) {
  TVMFFIObjectHandle function = NULL;
  if (TVMFFIFunctionGetGlobal(&(TVMFFIByteArray){name, strlen(name)}, &function)) return fail_as_tvm_did();
  if (!function) return fail("TVM's runtime has no function '%s'", name);
  int status = call(function, arguments, count, result);
  TVMFFIObjectDecRef(function);
  return status;
}

static int find_function(TVMFFIAny module, const char *name, TVMFFIAny *function) {
  TVMFFIAny arguments[] = {module, text(name), {.type_index = kTVMFFIBool, .v_int64 = 1}};
  if (call_global("ffi.ModuleGetFunction", arguments, 3, function)) return -1;
  return function->type_index == kTVMFFIFunction ? 0 : fail("model.so has no function '%s'", name);
}

static int call_member(TVMFFIAny module, const char *name, TVMFFIAny *arguments, int count, TVMFFIAny *result) {
  TVMFFIAny function = {0};
  int status = find_function(module, name, &function) || call(function.v_obj, arguments, count, result);
  release(&function);
  return -status;
}

/* A view of a function's results, whether it returned one or a tuple. */
static TVMFFISeqCell results_of(TVMFFIAny *returned) {
  if (returned->type_index == kTVMFFIArray) return *(TVMFFISeqCell *)contents(returned->v_obj);
  return (TVMFFISeqCell){.data = returned, .size = 1};
}

/* ---- Tensors ---- */

static int count_of(const mb_tensor *tensors) {
  int count = 0;
  while (tensors[count].name) count++;
  return count;
}

static void *data_of(TVMFFIAny tensor) {
  const DLTensor *view = contents(tensor.v_obj);
  return (char *)view->data + view->byte_offset;
}

static size_t bytes_of(TVMFFIAny tensor) {
  const DLTensor *view = contents(tensor.v_obj);
  size_t bytes = (view->dtype.bits + 7) / 8;
  for (int axis = 0; axis < view->ndim; axis++) bytes *= view->shape[axis];
  return bytes;
}

static void free_tensor(DLManagedTensor *tensor) {
  free(tensor->dl_tensor.data);
  free(tensor);
}

static int allocate(const mb_tensor *wanted, TVMFFIAny *tensor) {
  DLTensor view = {.device = {kDLCPU, 0}, .ndim = wanted->rank, .shape = (int64_t *)wanted->shape};
  if (TVMFFIDataTypeFromString(&(TVMFFIByteArray){wanted->dtype, strlen(wanted->dtype)}, &view.dtype))
    return fail_as_tvm_did();
  DLManagedTensor *managed = malloc(sizeof *managed);
  if (!managed || posix_memalign(&view.data, TENSOR_ALIGNMENT, wanted->bytes + 1)) {
    free(managed);
    return fail("no memory for '%s'", wanted->name);
  }
  *managed = (DLManagedTensor){.dl_tensor = view, .deleter = free_tensor};
  TVMFFIObjectHandle handle;
  if (TVMFFITensorFromDLPack(managed, 0, 0, &handle)) {
    free_tensor(managed);
    return fail_as_tvm_did();
  }
  *tensor = (TVMFFIAny){.type_index = kTVMFFITensor, .v_obj = handle};
  return 0;
}

/* ---- Opening ---- */

static int use_all_cores(void) {
  cpu_set_t allowed;
  if (getenv("TVM_NUM_THREADS") || getenv("OMP_NUM_THREADS") || sched_getaffinity(0, sizeof allowed, &allowed))
    return 0;
  char names[CPU_SETSIZE][8];
  TVMFFIAny cores[CPU_SETSIZE];
  int count = 0;
  for (int core = 0; core < CPU_SETSIZE; core++) {
    if (!CPU_ISSET(core, &allowed)) continue;
    snprintf(names[core], sizeof names[core], "%d", core);
    cores[count++] = text(names[core]);
  }
  TVMFFIAny arguments[3] = {integer(SHARE_THESE_CORES), integer(count)};
  int status = call_global("ffi.Array", cores, count, &arguments[2]) ||
               call_global("runtime.config_threadpool", arguments, 3, NULL);
  release(&arguments[2]);
  return -status;
}

static int has_header(FILE *file, const char *header) {
  uint64_t length;
  if (fread(&length, sizeof length, 1, file) != 1 || length != strlen(header)) return 0;
  for (; *header; header++)
    if (getc(file) != (unsigned char)*header) return 0;
  return 1;
}

static int read_parameters(const mb_signature *signature, const char *path, TVMFFIAny *tensors) {
  FILE *file = fopen(path, "rb");
  if (!file) return fail("cannot open %s: %s", path, strerror(errno));
  int status = has_header(file, signature->parameters_header) ? 0 : fail("%s is not for this model", path);
  for (int i = 0; !status && signature->parameters[i].name; i++) {
    const mb_tensor *wanted = &signature->parameters[i];
    status = allocate(wanted, &tensors[i]);
    if (!status && (fseeko(file, wanted->offset, SEEK_SET) ||
                    fread(data_of(tensors[i]), 1, wanted->bytes, file) != wanted->bytes))
      status = fail("%s is cut short in '%s'", path, wanted->name);
  }
  fclose(file);
  return status;
}

static int transform_parameters(mb_model *model, const char *folder, TVMFFIAny *transformed) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/params.safetensors", folder);
  int count = count_of(model->signature->parameters);
  TVMFFIAny *tensors = calloc(count + 1, sizeof *tensors);
  if (!tensors) return fail("no memory for the parameters");
  int status = read_parameters(model->signature, path, tensors) ||
               call_member(model->machine, "transform_params", tensors, count, transformed);
  release_all(tensors, count);
  return -status;
}

static int make_arguments(mb_model *model, TVMFFISeqCell parameters) {
  int inputs = count_of(model->signature->inputs);
  model->arguments = calloc(inputs + parameters.size + 1, sizeof *model->arguments);
  if (!model->arguments) return fail("no memory for the inputs");
  model->argument_count = inputs + parameters.size;
  for (int i = 0; i < inputs; i++)
    if (allocate(&model->signature->inputs[i], &model->arguments[i])) return -1;
  for (int i = 0; i < parameters.size; i++)
    if (TVMFFIAnyViewToOwnedAny((TVMFFIAny *)parameters.data + i, &model->arguments[inputs + i]))
      return fail_as_tvm_did();
  return 0;
}

static int start(mb_model *model, const char *folder) {
  for (const char *const *name = model->signature->instruction_sets; *name; name++)
    if (lacks(*name)) return fail("the model was built for a processor with %s, which this one lacks", *name);

  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/lib/libtvm_runtime.so", folder);
  if (!dlopen(path, RTLD_NOW | RTLD_GLOBAL)) return fail("%s", dlerror());
  snprintf(path, sizeof path, "%s/model.so", folder);
  TVMFFIAny file = text(path), device[] = {integer(kDLCPU), integer(0), integer(POOLED_ALLOCATOR)};
  if (use_all_cores() || call_global("ffi.ModuleLoadFromFile", &file, 1, &model->library) ||
      call_member(model->library, "vm_load_executable", NULL, 0, &model->machine) ||
      call_member(model->machine, "vm_initialization", device, 3, NULL) ||
      find_function(model->machine, "main", &model->main))
    return -1;

  if (!model->signature->parameters) return make_arguments(model, (TVMFFISeqCell){0});
  TVMFFIAny transformed = {0};
  int status =
      transform_parameters(model, folder, &transformed) || make_arguments(model, results_of(&transformed));
  release(&transformed);
  return -status;
}

mb_model *mb_open(const mb_signature *signature, const char *folder) {
  mb_model *model = calloc(1, sizeof *model);
  if (!model) {
    fail("no memory for the model");
    return NULL;
  }
  model->signature = signature;
  if (!start(model, folder)) return model;
  mb_close(model);
  return NULL;
}

void mb_close(mb_model *model) {
  if (!model) return;
  release_all(model->arguments, model->argument_count);
  release(&model->main);
  release(&model->machine);
  release(&model->library);
  free(model);
}

/* ---- Running ---- */

int mb_run(mb_model *model, const void *const *inputs, void *const *outputs) {
  const mb_signature *signature = model->signature;
  for (int i = 0; signature->inputs[i].name; i++)
    memcpy(data_of(model->arguments[i]), inputs[i], signature->inputs[i].bytes);

  TVMFFIAny returned = {0};
  if (call(model->main.v_obj, model->arguments, model->argument_count, &returned)) return -1;
  TVMFFISeqCell results = results_of(&returned);
  int status = results.size == count_of(signature->outputs) ? 0 : fail("model.h does not describe model.so");
  for (int i = 0; !status && i < results.size; i++) {
    TVMFFIAny result = ((TVMFFIAny *)results.data)[i];
    if (result.type_index != kTVMFFITensor || bytes_of(result) != signature->outputs[i].bytes)
      status = fail("the output '%s' is not the tensor that model.h describes", signature->outputs[i].name);
    else
      memcpy(outputs[i], data_of(result), signature->outputs[i].bytes);
  }
  release(&returned);
  return status;
}
