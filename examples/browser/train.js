import { readTensors, Trainer } from "onnx-autodiff";

const BATCH_SIZE = 32;

/** Trains the step model in `folder`, tells `view` how it goes, and returns the state for `onnx-autodiff export`. */
export async function train(folder, backend, epochs, view) {
  const ort = await import(`onnxruntime-web/${backend}`);
  const [data, heldOut] = await Promise.all(
    ["train", "test"].map((set) => readTensors(`${folder}/${set}.safetensors`)),
  );
  const trainer = await Trainer.load(ort, `${folder}/step.onnx`, {
    inference: `${folder}/predict.onnx`,
    session: { executionProviders: [backend], logSeverityLevel: 3 },
  });
  const validate = async () => view.validated(await trainer.evaluate(heldOut), heldOut, await trainer.predict(heldOut));
  try {
    view.started(epochs * Math.ceil(data.target.dims[0] / BATCH_SIZE));
    await validate();
    for (let epoch = 0; epoch < epochs; epoch++) {
      for (const batch of batches(data)) await view.stepped(await trainer.step(batch, 0.003));
      await validate();
    }
    return await trainer.save();
  } finally {
    await trainer.dispose();
  }
}

function* batches(tensors) {
  const [examples] = tensors.target.dims;
  for (let first = 0; first < examples; first += BATCH_SIZE) {
    const size = Math.min(BATCH_SIZE, examples - first);
    const rows = ({ type, data, dims }) => {
      const width = data.length / examples;
      return { type, data: data.subarray(first * width, (first + size) * width), dims: [size, ...dims.slice(1)] };
    };
    yield Object.fromEntries(Object.entries(tensors).map(([name, tensor]) => [name, rows(tensor)]));
  }
}
