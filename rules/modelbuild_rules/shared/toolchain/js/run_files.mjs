// Runs the model on files of raw values:
//
//     node example.mjs [SIZES] INPUT... OUTPUT...
//
// with one file for each input and output, in their declared order. An input file may hold several tensors,
// one after another, and the model then runs once for each. If the model has dimensions that vary, SIZES is a
// text file with a line of their sizes for each run. The shapes of a run's outputs are printed as one line.
import { appendFileSync, readFileSync, writeFileSync } from "node:fs";
import { ARRAYS, load } from "./model.mjs";

const model = await load();
const ranged = model.dims.length > 0, paths = process.argv.slice(2 + ranged);
if (paths.length !== model.inputs.length + model.outputs.length) {
  const sizes = ranged ? `SIZES INPUT... OUTPUT...\nSIZES has a line for each run: ${model.dims.map((dim) => dim.name).join(" ")}` : "";
  console.error(`usage: node example.mjs ${sizes || "INPUT... OUTPUT..."}\nOne file of raw values for each of:`);
  for (const { name, dtype, shape } of [...model.inputs, ...model.outputs]) console.error(`  ${name}: ${dtype} [${shape}]`);
  process.exit(2);
}

const count = (shape, dims) => shape.reduce((product, axis) => product * (typeof axis === "string" ? dims[axis] : axis), 1);
const inputs = model.inputs.map(({ name, dtype, shape }, position) => ({
  name, shape, start: 0, values: new ARRAYS[dtype](new Uint8Array(readFileSync(paths[position])).buffer),
}));
const results = paths.slice(inputs.length);
for (const path of results) writeFileSync(path, "");

const named = (line) => Object.fromEntries(line.trim().split(/\s+/).map((size, n) => [model.dims[n]?.name, Number(size)]));
const runs = ranged
  ? readFileSync(process.argv[2], "utf8").trim().split(/\s*\n/).map(named)
  : Array(Math.ceil(Math.max(1, ...inputs.map(({ shape, values }) => values.length / count(shape) || 0)))).fill({});
for (const dims of runs) {
  const feed = inputs.map((input) => [input.name, input.values.subarray(input.start, (input.start += count(input.shape, dims)))]);
  const outputs = model.run(Object.fromEntries(feed), dims);
  model.outputs.forEach(({ name }, position) => appendFileSync(results[position], outputs[name]));
  console.log(model.outputs.map(({ name }) => JSON.stringify(model.shapes[name])).join(" "));
}
