/** State files, as `grad` and `fit` write them and as `export` reads them. */
import { fail, listed } from "./errors.js";
import { read, type Source, subjectOf, urlOf } from "./files.js";
import { type Model, parseRecord } from "./model.js";
import { decode, encode } from "./safetensors.js";
import { KEY, type Signature } from "./signature.js";
import { filled, type HostTensor, type Type } from "./tensors.js";

const FORMAT = 2;
const LATEST = "optimizer.latest."; // Only `fit --resume` reads these.
const REMEDY = "Give a state of this step model";

type State = Record<string, HostTensor>;
type Header = { source?: string | null; zeros?: Record<string, { type: Type; shape: number[] }> };

export function stateBeside(model: Source): URL {
  const url = urlOf(model) ?? fail("a model that is given as bytes has no file beside it. Give the option state.");
  return new URL(`./${url.pathname.replace(/.*\//, "").replace(/\.[^.]*$/, "")}.state.safetensors`, url);
}

/** A state that holds only weights and statistics gets a fresh optimizer. */
export async function readState(source: Source, model: Model, signature: Signature): Promise<State> {
  const [subject, { following, trained, step }] = [subjectOf(source, "the state"), signature];
  const { tensors, metadata } = decode(await read(source), subject);
  const { source: origin, zeros = {} } = parseRecord<Header>(metadata[KEY] ?? "{}", FORMAT, subject);
  if (origin && origin !== step.source) fail(`${subject} was trained from a model with other weights. ${REMEDY}.`);
  const held = new Set([...Object.keys(tensors), ...Object.keys(zeros)].filter((name) => !name.startsWith(LATEST)));
  const isFresh = held.size === trained.length && trained.every((name) => held.has(name));
  const lacking = isFresh ? [] : [...following.keys()].filter((name) => !held.has(name));
  if (lacking.length) fail(`${subject} lacks ${listed(lacking)}. ${REMEDY}.`);
  const unknown = [...held].filter((name) => !following.has(name));
  if (unknown.length) fail(`${subject} holds ${listed(unknown)}, which the step model does not take. ${REMEDY}.`);

  const state: State = {};
  for (const name of following.keys()) {
    const wanted = model.inputs.get(name) as { type: Type; dims: number[] };
    const found = tensors[name] ?? (zeros[name] ? { type: zeros[name].type, dims: zeros[name].shape } : wanted);
    const [is, shouldBe] = [found, wanted].map(({ type, dims }) => `${type}[${dims}]`);
    if (is !== shouldBe) fail(`'${name}' is ${is} in ${subject}, not ${shouldBe}. ${REMEDY}.`);
    state[name] = tensors[name] ?? filled(wanted.type, wanted.dims, isFresh ? step.fills[name] : 0);
  }
  return state;
}

export function encodeState(state: State, { step }: Signature): Uint8Array<ArrayBuffer> {
  return encode(state, { [KEY]: JSON.stringify({ format: 1, source: step.source, progress: null }) });
}
