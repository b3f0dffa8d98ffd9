/* Uses all of a bundle's C interface: reads images from standard input, and writes their logits. */
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "model.h"

static float image[4 * 3 * 16 * 16], logits[4 * 10];

int main(int argc, char **argv) {
  const mb_tensor *input = &model_inputs[MODEL_INPUT_IMAGE], *output = &model_outputs[MODEL_OUTPUT_LOGITS];
  assert(argc == 2 && MODEL_NUM_INPUTS == 1 && MODEL_NUM_OUTPUTS == 1);
  assert(!strcmp(input->name, "image") && !strcmp(input->dtype, "float32") && input->bytes == sizeof image);
  assert(output->rank == 2 && output->shape[1] == 10 && !output[1].name);
  assert(model_signature.inputs == input && model_signature.outputs == output);
  assert(model_signature.instruction_sets[0]);
  if (model_signature.parameters) assert(model_signature.parameters->offset && model_signature.parameters_header);
  assert(!mb_open(&model_signature, "no such folder") && strlen(mb_error()));

  const void *inputs[] = {[MODEL_INPUT_IMAGE] = image};
  void *outputs[] = {[MODEL_OUTPUT_LOGITS] = logits};
  mb_model *model = mb_open(&model_signature, argv[1]);
  if (!model || !fread(image, sizeof image, 1, stdin) || mb_run(model, inputs, outputs)) {
    fprintf(stderr, "%s\n", mb_error());
    return 1;
  }
  mb_close(model);
  return !fwrite(logits, sizeof logits, 1, stdout);
}
