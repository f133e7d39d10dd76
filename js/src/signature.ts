/** What each input and output of a step model is for, as its metadata records it. */
import { fail, listed } from "./errors.js";
import { type Model, parseRecord } from "./model.js";

export const KEY = "onnx_autodiff";
const FORMAT = 2;
const FED = { key: "onnx_autodiff.state", format: 1 };

interface Port {
  name: string;
  role: string;
  value: string;
}

export interface Padding {
  mask: string;
  is_inverted: boolean;
  axes: number[];
  is_time_first: boolean;
}

interface Step {
  source: string;
  hyperparameters: { learning_rate: number };
  fills: Record<string, number>;
  statistics: Record<string, string>;
  examples?: { axes: Record<string, number>; merged: string[]; doubt: string | null } | null;
  has_noise?: boolean;
}

interface Transform {
  options: { loss: string[]; ignore_index: number; split?: string };
  inputs: Port[];
  outputs: Port[];
  step?: Step | null;
  terms?: { class_axis: number; target: string; padding: Padding | null; classes?: number | null }[];
}

/** The input `target` holds labels for the classes that the value `scores` has along `axis`. */
export interface Labels {
  target: string;
  scores: string;
  axis: number;
  padding: Padding | null;
  /** Their number, if the file tells it */
  classes?: number | null;
}

export interface Signature {
  step: Step;
  /** The output that replaces each input of the state */
  following: Map<string, string>;
  /** The inputs of the state that are not the optimizer's own */
  trained: string[];
  data: string[];
  labels: Labels[];
  ignored: number;
  loss: string;
  applied: string;
  rate: string;
  seed?: string;
  /** The optional input that lets a step skip the rows which only the source's outputs need */
  lossOnly?: string;
}

export function signatureOf({ metadata, inputs, subject }: Model): Signature {
  const record = parseRecord<{ transforms?: Transform[] }>(metadata[KEY] ?? "{}", FORMAT, subject).transforms?.at(-1);
  if (!record?.step) fail(`${subject} is not a step model. Write one with grad --loss KIND --optimizer NAME.`);
  if (record.options.split) fail(`${subject} is only half of a step. Write the step without --split.`);
  const ports = (role: string) => [...record.inputs, ...record.outputs].filter((port) => port.role === role);
  const [loss, applied, rate] = ["loss", "step applied", "learning rate"].map((role) => ports(role)[0].name);
  const following = new Map(ports("next state").map((port) => [port.value, port.name]));
  const optimizer = new Map(ports("optimizer state").map((port) => [port.name, port.value]));
  const labels = (record.terms ?? []).flatMap(({ target, class_axis: axis, padding, classes }, index) => {
    const scores = /^(.*)=(cross-entropy|causal-lm|focal|dice)\*[^*]*$/.exec(record.options.loss[index])?.[1];
    return scores ? [{ target, scores, axis, padding, classes }] : [];
  });
  return {
    step: record.step,
    following,
    trained: [...following.keys()].filter((name) => !optimizer.has(name)),
    data: [...inputs.keys()].filter((name) => !inputs.get(name)?.hasDefault && !following.has(name) && name !== rate),
    labels,
    lossOnly: ports("loss only")[0]?.name,
    ignored: record.options.ignore_index,
    loss,
    applied,
    rate,
    seed: [...optimizer].find(([, meaning]) => meaning === "optimizer.seed")?.[0],
  };
}

/** The inputs of an inference model that the state feeds. Any trained tensor that it left out would stay untrained. */
export function fedInputsOf(inference: Model, signature: Signature, numberIn: (name: string) => unknown): string[] {
  const { metadata, subject } = inference;
  const remedy = "Write it with export --weights inputs, from this step model's source and state";
  const text = metadata[FED.key] ?? fail(`${subject} does not take its weights as inputs. ${remedy}.`);
  type Record = { source: string; inputs: string[]; constants: { [name: string]: number } };
  const { source, inputs, constants } = parseRecord<Record>(text, FED.format, subject);
  if (source !== signature.step.source) fail(`${subject} was made from a model with other weights. ${remedy}.`);
  const differing = [
    ...signature.trained.filter((name) => !inputs.includes(name) && constants[name] !== numberIn(name)),
    ...inputs.filter((name) => !signature.trained.includes(name)),
  ];
  if (differing.length) fail(`${subject} and the step model differ in ${listed(differing)}. ${remedy}.`);
  return inputs;
}
