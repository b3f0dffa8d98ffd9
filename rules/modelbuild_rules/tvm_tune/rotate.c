/* Calls a VM's saved closures "turn0", "turn1", ... one after another, wherever the VM runs.
 *
 * Each closure holds its own copy of a kernel's weights. Timed on one copy, a kernel would find them in
 * the nearest cache, where they never are in a model. */

#include <stdio.h>
#include <tvm/ffi/c_api.h>

/* next_turn(vm, closures) */
TVM_FFI_DLL_EXPORT int __tvm_ffi_next_turn(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  static const char lookup_name[] = "ffi.ModuleGetFunction";
  static TVMFFIObjectHandle lookup;
  static unsigned turn;

  TVMFFIByteArray global = {lookup_name, sizeof lookup_name - 1};
  if (!lookup && TVMFFIFunctionGetGlobal(&global, &lookup)) return -1;

  char name[32];
  snprintf(name, sizeof name, "turn%u", turn++ % (unsigned)args[1].v_int64);
  TVMFFIAny query[] = {args[0], {.type_index = kTVMFFIRawStr, .v_c_str = name}, {.type_index = kTVMFFIBool}};
  TVMFFIAny closure = {.type_index = kTVMFFINone};
  if (TVMFFIFunctionCall(lookup, query, 3, &closure)) return -1;

  int failed = TVMFFIFunctionCall(closure.v_obj, NULL, 0, result);
  TVMFFIObjectDecRef(closure.v_obj);
  return failed;
}
