// Checks that the model in this folder is intact and gives its golden outputs on this machine:
//
//     node selftest.mjs
//
// The exit code is 0 if so, and 1 otherwise.
import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";
import { ARRAYS, load } from "./model.mjs";

const read = (name) => new Uint8Array(readFileSync(new URL(name, import.meta.url)));
const golden = (role, position, { dtype }) => new ARRAYS[dtype](read(`golden/${role}${position}.bin`).buffer);

function fail(reason) {
  console.error(`FAILED: ${reason}`);
  process.exit(1);
}

function fromHalf(bits) {
  const exponent = (bits >> 10) & 31, fraction = bits & 1023;
  const size = exponent === 31 ? (fraction ? NaN : Infinity) : exponent ? (1024 + fraction) * 2 ** (exponent - 25) : fraction * 2 ** -24;
  return bits >> 15 ? -size : size;
}

/** |found - golden| / |golden|. Equal infinities and the huge negative fills of masks are left out. */
function relativeError(found, wanted) {
  let error = 0, length = 0;
  wanted.forEach((should, n) => {
    const is = found[n];
    if ((Math.abs(should) === Infinity && is === should) || (should <= -1e9 && is <= -1e9)) return;
    error += (is - should) ** 2;
    length += should ** 2;
  });
  return error === 0 ? 0 : Math.sqrt(error / length);
}

function matches({ name, dtype }, found, wanted) {
  if (found.length !== wanted.length) return false;
  if (dtype.startsWith("float")) {
    const error = relativeError(...[found, wanted].map((a) => (dtype === "float16" ? Float32Array.from(a, fromHalf) : a)));
    console.log(`${name}: relative error ${error.toPrecision(3)}, at most ${expected.relative_error} allowed`);
    return error <= expected.relative_error;
  }
  const differing = wanted.filter((should, n) => should !== found[n]).length;
  console.log(`${name}: ${differing} of ${wanted.length} values differ`);
  return differing <= Math.floor(expected.flips * wanted.length);
}

const expected = JSON.parse(new TextDecoder().decode(read("golden/expected.json")));
for (const [name, checksum] of Object.entries(expected.sha256))
  if (createHash("sha256").update(read(name)).digest("hex") !== checksum) fail(`${name} is damaged or was replaced`);

const model = await load();
const outputs = model.run(Object.fromEntries(model.inputs.map((t, n) => [t.name, golden("input", n, t)])), expected.dims);
const verdicts = model.outputs.map((t, n) => matches(t, outputs[t.name], golden("output", n, t)));
if (verdicts.includes(false)) fail("the outputs are not the golden ones");
console.log("self-test passed");
