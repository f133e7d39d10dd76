/** Cutting a step model down to some outputs, or to its forward pass out of training mode, as its marks say. */
import { ATTRIBUTE, GRAPH, MODEL, nameOf, NODE, outputsFor, pairs, TENSOR } from "./model.js";
import { Message } from "./protobuf.js";

const MARK = "onnx_autodiff.at_inference";
const INTEGER_ATTRIBUTE = 2;
const EMPTY = new Message();

type Change = (node: Message) => Message[];

/** onnxruntime computes every output, whichever are fetched. `lossOnly` names the input to fix at true. */
export function computingOnly(step: Message, outputs: string[], lossOnly?: string): Message {
  const whole = step.message(MODEL.graph) ?? EMPTY;
  const read = new Set(whole.messages(GRAPH.inputs).map(nameOf));
  const graph = pruned(whole, outputsFor(whole, outputs), read, (node) => [node]);
  const initializers = graph
    .messages(GRAPH.initializers)
    .map((tensor) => (tensor.string(TENSOR.name) === lossOnly ? tensor.with({ [TENSOR.bytes]: "\x01" }) : tensor));
  return step.with({ [MODEL.graph]: graph.with({ [GRAPH.initializers]: initializers }) });
}

/** A model that computes the loss as the exported model will, and the names of all that it reads. */
export function forwardPass(step: Message, loss: string): { model: Message; read: Set<string> } {
  const [whole, read] = [step.message(MODEL.graph) ?? EMPTY, new Set<string>()];
  const graph = pruned(whole, outputsFor(whole, [loss]), read, atInference);
  const inputs = graph.messages(GRAPH.inputs).filter((value) => read.has(nameOf(value)));
  return { model: step.with({ [MODEL.graph]: graph.with({ [GRAPH.inputs]: inputs }) }), read };
}

/** Names are unique across a step model's graphs, so one set of those that are `read` serves them all. */
function pruned(graph: Message, outputs: Message[], read: Set<string>, change: Change): Message {
  for (const value of outputs) read.add(nameOf(value));
  const nodes = [];
  for (const node of graph.messages(GRAPH.nodes).flatMap(change).reverse()) {
    if (!node.strings(NODE.outputs).some((name) => read.has(name))) continue;
    for (const name of node.strings(NODE.inputs)) if (name) read.add(name);
    nodes.push(withBodiesPruned(node, read, change));
  }
  const initializers = graph.messages(GRAPH.initializers).filter((tensor) => read.has(tensor.string(TENSOR.name)));
  return graph.with({ [GRAPH.nodes]: nodes.reverse(), [GRAPH.outputs]: outputs, [GRAPH.initializers]: initializers });
}

/** An If or a Loop also gives what the backward pass needs. A Loop's carries stay, and its body gives a condition first. */
function withBodiesPruned(node: Message, read: Set<string>, change: Change): Message {
  const [operator, outputs] = [node.string(NODE.operator), node.strings(NODE.outputs)];
  const [carries, offset] =
    operator === "Loop" ? [node.strings(NODE.inputs).length - 2, 1] : [operator === "If" ? 0 : Infinity, 0];
  const kept = outputs.map((name, index) => index < carries || read.has(name));
  const attributes = node.messages(NODE.attributes).map((attribute) => {
    const body = attribute.message(ATTRIBUTE.graph);
    if (!body) return attribute;
    const results = body.messages(GRAPH.outputs).filter((_, index) => kept[index - offset] ?? true);
    return attribute.with({ [ATTRIBUTE.graph]: pruned(body, results, read, change) });
  });
  return node.with({ [NODE.outputs]: outputs.filter((_, index) => kept[index]), [NODE.attributes]: attributes });
}

/** Dropout's product gives up its mask, and BatchNormalization takes the running statistics. */
function atInference(node: Message): Message[] {
  const mark = pairs(node, NODE.metadata)[MARK];
  if (!mark) return [node];
  const { statistics, type }: { statistics?: string[]; type: number } = JSON.parse(mark);
  const [operator, inputs] = [node.string(NODE.operator), node.strings(NODE.inputs)];
  if (operator === "Mul" && !statistics) return [node.with({ [NODE.operator]: "Identity", [NODE.inputs]: inputs[0] })];
  if (operator !== "BatchNormalization" || !statistics) return [node];
  const to = EMPTY.with({ [ATTRIBUTE.name]: "to", [ATTRIBUTE.integer]: type, [ATTRIBUTE.type]: INTEGER_ATTRIBUTE });
  const running = statistics.map((_, index) => `${node.strings(NODE.outputs)[0]}/running_${index}`);
  const casts = statistics.map((name, index) =>
    EMPTY.with({ [NODE.operator]: "Cast", [NODE.inputs]: name, [NODE.outputs]: running[index], [NODE.attributes]: to }),
  );
  return [...casts, node.with({ [NODE.inputs]: [...inputs.slice(0, 3), ...running] })];
}
