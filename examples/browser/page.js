import { drawLosses } from "./chart.js";
import { train } from "./train.js";

const DIGITS_SHOWN = 32;
const PAINT_INTERVAL = 30; // Milliseconds

const element = (id) => document.getElementById(id);
const show = (texts) => Object.entries(texts).forEach(([id, text]) => (element(id).textContent = text));
const draw = () => drawLosses(element("chart"), curves);

let curves = { steps: 100, training: [], heldOut: [] };
let painted = 0;

const view = {
  started(steps) {
    curves = { steps, training: [], heldOut: [] };
    show({ status: "Training…", step: `0 / ${steps}`, loss: "–" });
  },

  async stepped({ loss }) {
    const step = curves.training.length + 1;
    curves.training.push([step, loss]);
    show({ step: `${step} / ${curves.steps}`, loss: loss.toFixed(3) });
    if (performance.now() - painted < PAINT_INTERVAL) return;
    draw();
    await new Promise((resolve) => setTimeout(resolve)); // WASM never yields to the page by itself.
    painted = performance.now();
  },

  validated(loss, { image, target }, { logits }) {
    const readings = Array.from(target.data, (label, index) => {
      const scores = [...row(logits, index)];
      const digit = scores.indexOf(Math.max(...scores));
      return { digit, isRight: digit === Number(label), pixels: row(image, index) };
    });
    const accuracy = readings.filter(({ isRight }) => isRight).length / readings.length;
    curves.heldOut.push([curves.training.length, loss]);
    show({ "held-out": loss.toFixed(3), accuracy: `${(100 * accuracy).toFixed(1)}%` });
    element("digits").replaceChildren(...readings.slice(0, DIGITS_SHOWN).map(picture));
    element("readings").hidden = false;
    draw();
  },
};

function row({ data, dims }, index) {
  const width = data.length / dims[0];
  return data.subarray(index * width, (index + 1) * width);
}

function picture({ digit, isRight, pixels }) {
  const side = Math.sqrt(pixels.length);
  const canvas = Object.assign(document.createElement("canvas"), { width: side, height: side });
  const colours = Uint8ClampedArray.from([...pixels].flatMap((ink) => [255, 255, 255, 255 * ink]));
  canvas.getContext("2d").putImageData(new ImageData(colours, side), 0, 0);
  const figure = Object.assign(document.createElement("div"), { className: isRight ? "" : "wrong" });
  figure.append(canvas, isRight ? digit : `${digit} ✗`);
  return figure;
}

element("settings").onsubmit = async (event) => {
  event.preventDefault();
  const { backend, epochs } = Object.fromEntries(new FormData(event.target));
  element("controls").disabled = element("download").hidden = true;
  show({ status: "Loading…", error: "" });
  try {
    const state = await train("digits", backend, Number(epochs), view);
    URL.revokeObjectURL(element("download").href);
    Object.assign(element("download"), { href: URL.createObjectURL(new Blob([state])), hidden: false });
    show({ status: "Done. To get the trained model, give the downloaded state to onnx-autodiff export." });
  } catch (error) {
    show({ status: "", error: error.message ?? error });
  }
  element("controls").disabled = false;
};

new ResizeObserver(draw).observe(element("chart"));
if (!(await navigator.gpu?.requestAdapter())) {
  element("webgpu").disabled = true;
  element("webgpu").parentElement.append(" (not in this browser)");
}
