/** Checking a caller's batch, and copying it into the types that the model takes. */
import { fail, listed } from "./errors.js";
import type { Input } from "./model.js";
import type { Labels, Signature } from "./signature.js";
import { bytesOf, fromBytes, type HostTensor, sizeOf, type Type, TYPES } from "./tensors.js";

const Halves = (globalThis as { Float16Array?: Float32ArrayConstructor }).Float16Array; // Node 22 has none.

/** An `ort.Tensor` in main memory, or any flat array of numbers with its shape. */
export interface Values {
  readonly data: ArrayLike<number | bigint | boolean | string>;
  readonly dims: readonly number[];
  readonly type?: string;
}

/** By input name */
export type Batch = Readonly<Record<string, Values>>;

export function checked(batch: Batch, inputs: Map<string, Input>, { step }: Signature): Record<string, HostTensor> {
  const required = [...inputs].filter(([, input]) => !input.hasDefault).map(([name]) => name);
  const lacking = required.filter((name) => !batch?.[name]);
  if (lacking.length) fail(`the batch lacks ${listed(lacking)}. Its keys must be ${required.join(", ")}.`);
  const spare = Object.keys(batch).filter((name) => !inputs.has(name));
  if (spare.length) fail(`the batch holds ${listed(spare)}, which the model does not take. Leave it out.`);

  const [tensors, sizes] = [{} as Record<string, HostTensor>, new Map<string, [name: string, size: number]>()];
  for (const [name, { type, dims: declared, rows }] of inputs) {
    if (!batch[name]) continue;
    const { data, dims } = (tensors[name] = converted(name, batch[name], type));
    const stray = rows === undefined ? undefined : [...data].find((index) => index < -rows || index >= rows);
    if (stray !== undefined)
      fail(`'${name}' holds ${stray}, but its table has ${rows} rows. Encode it for this model.`);
    const wanted = declared ?? dims.map(() => "?");
    if (wanted.length !== dims.length || wanted.some((dim, axis) => typeof dim === "number" && dim !== dims[axis]))
      fail(`'${name}' has shape [${dims}], but the model takes [${wanted}].`);
    const isCounted = step.examples?.doubt === null && !step.examples.merged.includes(name);
    for (const [axis, size] of dims.entries()) {
      const dim = isCounted && axis === step.examples?.axes[name] ? "examples" : wanted[axis];
      if (dim === "examples" && !size) fail("the batch holds no examples. Give at least one.");
      if (typeof dim === "number" || dim === "?") continue;
      const [first, its] = sizes.get(dim) ?? [name, size];
      if (its !== size) fail(`'${name}' has ${size} ${dim}, but '${first}' has ${its}.`);
      sizes.set(dim, [first, its]);
    }
  }
  return tensors;
}

/** The lowest and the highest label that counts, and 0. It leaves out a target whose padding is laid out otherwise. */
export function labelRange(batch: Record<string, HostTensor>, labels: Labels, ignored: number): [number, number] {
  const { data } = batch[labels.target];
  const padding = labels.padding && labels.padding.axes.length > 1 ? labels.padding : undefined;
  const mask = padding && batch[padding.mask]?.data;
  if (padding && (mask?.length !== data.length || padding.is_time_first || padding.axes[0] > padding.axes[1]))
    return [0, 0];
  let [low, high] = [0, 0];
  for (let index = 0; index < data.length; index++) {
    const label = Number(data[index]);
    if (label !== ignored && !(mask && !mask[index] !== padding.is_inverted))
      [low, high] = [Math.min(low, label), Math.max(high, label)];
  }
  return [low, high];
}

/** A float may lose precision. Nothing else may be lost. */
function converted(name: string, { data, dims, type: given }: Values, type: Type | undefined): HostTensor {
  if (!type) fail(`'${name}' is no tensor of numbers. Run this model with onnxruntime itself.`);
  if (!Array.isArray(dims) || data?.length !== sizeOf(dims))
    fail(`'${name}' must be a Tensor or { data, dims }, with one number in data for each element of dims.`);
  const isOfType = given ? given === type : type !== "float16" && data instanceof TYPES[type].Numbers;
  if (isOfType && ArrayBuffer.isView(data)) return fromBytes(type, [...dims], bytesOf(data));
  const Numbers = type === "float16" ? Halves : TYPES[type].Numbers;
  if (!Numbers || given === "float16") fail(`'${name}' cannot be converted to ${type} here. Give a ${type} Tensor.`);

  const [isFloat, isBig] = [type.startsWith("float"), type.endsWith("int64")];
  const result = new Numbers(data.length);
  for (let index = 0; index < data.length; index++) {
    const [item, number] = [data[index], Number(data[index])];
    const isNumber = ["number", "bigint", "boolean"].includes(typeof item) && (isFloat || Number.isInteger(number));
    if (isNumber) result[index] = isBig ? BigInt(item) : type === "bool" ? Number(number !== 0) : number;
    const fits = isFloat ? Number.isFinite(result[index]) === Number.isFinite(number) : result[index] == item;
    if (!isNumber || !fits) fail(`'${name}' holds ${item}, which does not fit the model's ${type}.`);
  }
  return { type, data: new TYPES[type].Numbers(result.buffer), dims: [...dims] };
}
