// Runs the model on files of raw values:
//
//     node example.mjs INPUT... OUTPUT...
//
// with one file for each input and output, in their declared order. An input file may hold several tensors,
// one after another, and the model then runs once for each.
import { appendFileSync, readFileSync, writeFileSync } from "node:fs";
import { ARRAYS, load } from "./model.mjs";

const model = await load();
const paths = process.argv.slice(2);
if (paths.length !== model.inputs.length + model.outputs.length) {
  console.error("usage: node example.mjs INPUT... OUTPUT...\nOne file of raw values for each of:");
  for (const { name, dtype, shape } of [...model.inputs, ...model.outputs]) console.error(`  ${name}: ${dtype} [${shape}]`);
  process.exit(2);
}

const inputs = model.inputs.map(({ name, dtype, shape }, position) => ({
  name,
  size: shape.reduce((product, extent) => product * extent, 1),
  values: new ARRAYS[dtype](new Uint8Array(readFileSync(paths[position])).buffer),
}));
const results = paths.slice(inputs.length);
for (const path of results) writeFileSync(path, "");

const runs = Math.max(1, ...inputs.map(({ size, values }) => (size ? values.length / size : 0)));
for (let run = 0; run < runs; run++) {
  const feed = inputs.map(({ name, size, values }) => [name, values.subarray(run * size, (run + 1) * size)]);
  const outputs = model.run(Object.fromEntries(feed));
  model.outputs.forEach(({ name }, position) => appendFileSync(results[position], outputs[name]));
}
