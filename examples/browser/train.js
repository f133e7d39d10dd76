import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";
import { readTensors, writeTensors } from "./safetensors.js";

const EPOCHS = 3;
const BATCH_SIZE = 32;

/** Trains the step model in `folder`, and returns its state as a file for `onnx-autodiff export`. */
export async function train(folder, log) {
  const start = await readTensors(`${folder}/step.state.safetensors`, ort.Tensor);
  const data = await readTensors(`${folder}/train.safetensors`, ort.Tensor);

  const session = await ort.InferenceSession.create(`${folder}/step.onnx`);
  const learning_rate = new ort.Tensor("float32", [0.003], []);
  const state = { ...start.tensors };
  for (let epoch = 1; epoch <= EPOCHS; epoch++) {
    const losses = [];
    for (const batch of batches(data.tensors)) {
      const results = await session.run({ ...state, ...batch, learning_rate });
      for (const name in state) state[name] = results[`${name}_next`];
      losses.push(results.loss.data[0]);
    }
    log(`epoch ${epoch}: loss ${(losses.reduce((a, b) => a + b) / losses.length).toFixed(4)}`);
    await new Promise((resolve) => setTimeout(resolve)); // Lets the page repaint.
  }
  return writeTensors(state, start.metadata);
}

function* batches(tensors) {
  const [examples] = tensors.target.dims;
  for (let first = 0; first < examples; first += BATCH_SIZE) {
    const size = Math.min(BATCH_SIZE, examples - first);
    const rows = ({ type, data, dims }) => {
      const width = data.length / examples;
      return new ort.Tensor(type, data.subarray(first * width, (first + size) * width), [size, ...dims.slice(1)]);
    };
    yield Object.fromEntries(Object.entries(tensors).map(([name, tensor]) => [name, rows(tensor)]));
  }
}
