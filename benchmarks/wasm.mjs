// Times a library and onnxruntime-web in turns, on the inputs NAME.bin of the working folder. See wasm.py.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const [peer, library, onnx] = process.argv.slice(2);
const ort = createRequire(`${peer}/`)("onnxruntime-web");
const { ARRAYS, load } = await import(`${library}/model.mjs`);
ort.env.wasm.numThreads = 1;

const model = await load();
const session = await ort.InferenceSession.create(readFileSync(onnx), { graphOptimizationLevel: "all" });
const feed = {}, tensors = {};
for (const { name, dtype, shape } of model.inputs) {
  feed[name] = new ARRAYS[dtype](new Uint8Array(readFileSync(`${name}.bin`)).buffer);
  tensors[name] = new ort.Tensor(dtype, feed[name], shape);
}

async function milliseconds(run) {
  const started = performance.now();
  await run();
  return performance.now() - started;
}

const pairs = [];
for (let turn = 0; turn < 30; turn++)
  pairs.push([await milliseconds(() => model.run(feed)), await milliseconds(() => session.run(tensors))]);
// The engine optimizes a function only after it has run for a while.
const median = (of) => pairs.slice(9).map(of).sort((a, b) => a - b)[10];
console.log(JSON.stringify({ ours: median(([a]) => a), theirs: median(([, b]) => b), ratio: median(([a, b]) => a / b) }));
