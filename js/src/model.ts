/** An ONNX file, and what onnxruntime does not tell of it: its metadata, and the files that hold its data. */
import { fail } from "./errors.js";
import { read, type Source, subjectOf, urlOf } from "./files.js";
import { Message } from "./protobuf.js";
import { type Type, typeWith } from "./tensors.js";

// The tags of onnx.proto
export const MODEL = { graph: 7, metadata: 14, functions: 25 };
export const GRAPH = { nodes: 1, initializers: 5, inputs: 11, outputs: 12 };
export const NODE = { inputs: 1, outputs: 2, operator: 4, attributes: 5, metadata: 9 };
export const ATTRIBUTE = { name: 1, integer: 3, tensor: 5, graph: 6, type: 20 };
export const TENSOR = { dims: 1, name: 8, bytes: 9, externalData: 13 };
const VALUE = { name: 1, type: 2 };
const FUNCTION = { nodes: 7 };
const TYPE = { tensor: 1, element: 1, shape: 2, dims: 1, size: 1, symbol: 2 };
const PAIR = { key: 1, value: 2 };

const REARRANGING = ["Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"];

/** A declared input. Sizes with the same name are equal, and "?" is any size. */
export interface Input {
  type?: Type;
  dims?: (number | string)[];
  hasDefault: boolean;
  /** The length of the shortest table in which every run looks up its elements */
  rows?: number;
}

export interface Model {
  subject: string;
  proto: Message;
  metadata: Record<string, string | undefined>;
  inputs: Map<string, Input>;
  externalData: { path: string; data: Uint8Array }[];
}

export async function readModel(source: Source, given: Record<string, Source> = {}): Promise<Model> {
  const [bytes, subject] = [await read(source), subjectOf(source, "the model")];
  const [proto, graph, locations] = parse(bytes, subject);
  const externalData = [...locations].map(async (path) => ({
    path,
    data: await read(given[path] ?? beside(source, path, subject)),
  }));
  const stored = new Set(graph.messages(GRAPH.initializers).map((tensor) => tensor.string(TENSOR.name)));
  const inputs = new Map(graph.messages(GRAPH.inputs).map((v) => [nameOf(v), inputOf(v, stored.has(nameOf(v)))]));
  noteTables(graph, inputs);
  const metadata = pairs(proto, MODEL.metadata);
  return { subject, proto, metadata, inputs, externalData: await Promise.all(externalData) };
}

export function nameOf(value: Message): string {
  return value.string(VALUE.name);
}

/** The declarations that make these values outputs. An inner value needs only its name. */
export function outputsFor(graph: Message, names: string[]): Message[] {
  const declared = new Map(graph.messages(GRAPH.outputs).map((value) => [nameOf(value), value]));
  return names.map((name) => declared.get(name) ?? new Message().with({ [VALUE.name]: name }));
}

export function pairs(message: Message, tag: number): Record<string, string | undefined> {
  return Object.fromEntries(message.messages(tag).map((pair) => [pair.string(PAIR.key), pair.string(PAIR.value)]));
}

/** One of the JSON records that onnx-autodiff keeps in metadata. */
export function parseRecord<T>(text: string, newestFormat: number, subject: string): T {
  let record, format;
  try {
    ({ format } = record = JSON.parse(text));
  } catch (error) {
    fail(`the metadata of ${subject} is damaged. Write the file again.`, error);
  }
  if (format > newestFormat) fail(`${subject} is in format ${format}. Upgrade this package to read it.`);
  return record;
}

function parse(bytes: Uint8Array, subject: string): [proto: Message, graph: Message, locations: Set<string>] {
  try {
    const proto = new Message(bytes);
    const graph = proto.message(MODEL.graph) ?? fail("it has no graph");
    const called = proto.messages(MODEL.functions).flatMap((body) => body.messages(FUNCTION.nodes));
    const tensors = [...storedIn(graph), ...called.flatMap(heldBy)];
    return [proto, graph, new Set(tensors.flatMap((tensor) => pairs(tensor, TENSOR.externalData).location ?? []))];
  } catch (error) {
    fail(`${subject} is not an ONNX model: it is cut short, or in another format. Give the whole .onnx file.`, error);
  }
}

function storedIn(graph: Message): Message[] {
  return [...graph.messages(GRAPH.initializers), ...graph.messages(GRAPH.nodes).flatMap(heldBy)];
}

function heldBy(node: Message): Message[] {
  const attributes = node.messages(NODE.attributes);
  return attributes.flatMap((a) => [...a.messages(ATTRIBUTE.tensor), ...a.messages(ATTRIBUTE.graph).flatMap(storedIn)]);
}

/** A model must not be able to read just any file. */
function beside(model: Source, path: string, subject: string): URL {
  const [url, parts] = [urlOf(model), path.split(/[/\\]/)];
  if (!url || parts.some((part) => part === ".." || part === "" || part.includes(":")))
    fail(`${subject} keeps data in '${path}'. Give that file in the option externalData.`);
  return new URL(parts.map(encodeURIComponent).join("/"), url);
}

/** For a token beyond its table, a GPU would read some other row without a word. */
function noteTables(graph: Message, inputs: Map<string, Input>): void {
  const shapes = new Map([...inputs].map(([name, { dims }]) => [name, dims]));
  for (const tensor of graph.messages(GRAPH.initializers))
    shapes.set(tensor.string(TENSOR.name), tensor.integers(TENSOR.dims));
  const isIndex = (type?: Type) => type === "int32" || type === "int64";
  const origins = new Map([...inputs].filter(([, { type }]) => isIndex(type)));
  for (const node of graph.messages(GRAPH.nodes)) {
    const [operator, [first, second]] = [node.string(NODE.operator), node.strings(NODE.inputs)];
    const setting = (name: string) =>
      node
        .messages(NODE.attributes)
        .find((a) => a.string(ATTRIBUTE.name) === name)
        ?.integer(ATTRIBUTE.integer);
    const [moved, indices] = [origins.get(first), origins.get(second)];
    if (moved && (operator === "Cast" ? isIndex(typeWith("onnx", setting("to"))) : REARRANGING.includes(operator)))
      origins.set(node.strings(NODE.outputs)[0], moved);
    const rows = indices && operator === "Gather" && shapes.get(first)?.at(setting("axis") ?? 0);
    if (indices && typeof rows === "number") indices.rows = Math.min(rows, indices.rows ?? rows);
  }
}

function inputOf(value: Message, hasDefault: boolean): Input {
  const tensor = value.message(VALUE.type)?.message(TYPE.tensor);
  const dims = tensor?.message(TYPE.shape)?.messages(TYPE.dims).map(dimOf);
  return { type: typeWith("onnx", tensor?.integer(TYPE.element)), dims, hasDefault };
}

/** Exporters write -1, ? and None for sizes that need not be equal. */
function dimOf(dim: Message): number | string {
  const [size, symbol] = [dim.integer(TYPE.size) ?? -1, dim.string(TYPE.symbol)];
  return size >= 0 ? size : /\p{L}/u.test(symbol) && symbol !== "None" ? symbol : "?";
}
