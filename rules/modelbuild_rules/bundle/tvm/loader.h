/* Loads and runs a library built by modelbuild. Include model.h, which describes one model to these functions. */
#ifndef MODELBUILD_LOADER_H
#define MODELBUILD_LOADER_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A dense, row-major tensor. */
typedef struct {
  const char *name;  /* as declared, in UTF-8 */
  const char *dtype; /* NumPy's name, such as "float32" */
  int rank;
  const int64_t *shape;
  size_t bytes;
  uint64_t offset; /* of a parameter, in params.safetensors */
} mb_tensor;

/* Each list ends with an entry whose name is NULL. */
typedef struct {
  const mb_tensor *inputs;
  const mb_tensor *outputs;
  const mb_tensor *parameters; /* NULL when they are embedded in model.so */
  const char *parameters_header; /* the table of contents that params.safetensors must have */
  const char *const *instruction_sets;
} mb_signature;

typedef struct mb_model mb_model;

/* Opens the model whose model.so is in `folder`. Returns NULL on failure.
 *
 * Calls from the opening thread use every core that it may run on, unless TVM_NUM_THREADS or OMP_NUM_THREADS
 * is set. A model serves one call at a time. */
mb_model *mb_open(const mb_signature *signature, const char *folder);

/* Reads one buffer for each input and fills one for each output. Returns 0, or -1 on failure. */
int mb_run(mb_model *model, const void *const *inputs, void *const *outputs);

void mb_close(mb_model *model);

/* Why this thread's last call failed. */
const char *mb_error(void);

#ifdef __cplusplus
}
#endif
#endif
