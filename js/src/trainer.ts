/** `Trainer`: a step model and its state, for a loop of one's own. */
import type { InferenceSession, Tensor } from "onnxruntime-common";

import { type Batch, checked, labelRange } from "./batch.js";
import { fail } from "./errors.js";
import type { Source } from "./files.js";
import { computingOnly, forwardPass } from "./forward.js";
import { type Model, readModel } from "./model.js";
import { type Runtime, Session, type Tensors, tensorsOf } from "./session.js";
import { fedInputsOf, type Signature, signatureOf } from "./signature.js";
import { encodeState, readState, stateBeside } from "./state.js";
import { filled, type HostTensor } from "./tensors.js";

export interface Options {
  /** The state to start from. Default: `<stem>.state.safetensors` beside the step model. */
  state?: Source;
  /** The model for `predict`, which `export --weights inputs` wrote. */
  inference?: Source;
  /** Files of external data, by the names that the models have for them. Default: the files beside the models. */
  externalData?: Record<string, Source>;
  /** The seed of Dropout's masks. Default: the state's. */
  seed?: number;
  /** Options for onnxruntime's sessions, such as `executionProviders`. */
  session?: InferenceSession.SessionOptions;
}

export interface Outcome {
  /** The loss before the update */
  loss: number;
  /** False if the step was skipped, since a gradient or a batch statistic was not finite */
  applied: boolean;
}

type HostTensors = Record<string, HostTensor>;

// onnxruntime-web runs one session at a time, so the calls of all trainers share one queue.
let queue: Promise<unknown> = Promise.resolve();

function inTurn<T>(work: () => Promise<T>): Promise<T> {
  const result = queue.then(work);
  queue = result.catch(() => {});
  return result;
}

/** Calls run in the order in which they were made, and each has copied its batch by the time it returns a promise. */
export class Trainer {
  private readonly sessions = new Map<"step" | "evaluate" | "predict", Session>();
  private readonly classes = new Map<string, number>();
  private state: Tensors = {};
  private isDisposed = false;

  private constructor(
    private readonly ort: Runtime,
    private readonly options: InferenceSession.SessionOptions,
    private readonly model: Model,
    private readonly signature: Signature,
    private readonly inference?: { model: Model; fed: string[] },
  ) {}

  /** Load a step model, which `grad --loss ... --optimizer ...` wrote, and its state. */
  static async load(ort: Runtime, step: Source, options: Options = {}): Promise<Trainer> {
    if (!ort?.InferenceSession) fail("Trainer.load takes onnxruntime's module first, and then the step model.");
    if (ort.env?.wasm?.proxy)
      fail("onnxruntime's proxy takes away the state that it is fed. Train in a worker instead.");
    const model = await readModel(step, options.externalData);
    const signature = signatureOf(model);
    const state = await readState(options.state ?? stateBeside(step), model, signature);
    if (options.seed !== undefined) {
      if (options.seed !== (options.seed | 0)) fail(`the seed must be a whole number of 32 bits, not ${options.seed}.`);
      if (signature.seed) state[signature.seed] = filled("int32", [], options.seed);
    }
    const other =
      options.inference === undefined ? undefined : await readModel(options.inference, options.externalData);
    const inference = other && { model: other, fed: fedInputsOf(other, signature, (name) => state[name].data[0]) };

    const trainer = new Trainer(ort, options.session ?? {}, model, signature, inference);
    trainer.state = tensorsOf(ort, state);
    const { loss, applied, following, labels } = signature;
    for (const { scores, classes } of labels) if (classes) trainer.classes.set(scores, classes);
    const uncounted = labels.flatMap(({ scores, classes }) => (classes ? [] : [scores]));
    const outputs = [...new Set([loss, applied, ...following.values(), ...uncounted])];
    const lean = { ...model, proto: computingOnly(model.proto, outputs, signature.lossOnly) };
    const resident = [...following].map(([name, output]): [string, string] => [output, state[name].type]);
    const session = await inTurn(() => Session.open(ort, lean, trainer.options, resident));
    trainer.sessions.set("step", session);
    return trainer;
  }

  /** Train on one batch. The rate defaults to the optimizer's. If the call fails, the state is as it was. */
  async step(batch: Batch, learningRate: number = this.signature.step.hyperparameters.learning_rate): Promise<Outcome> {
    if (!Number.isFinite(learningRate) || learningRate < 0)
      fail(`the learning rate must be 0 or more, not ${learningRate}.`);
    const [data, { following, loss, applied, rate }] = [this.checked(batch), this.signature];
    return this.inTurn(async () => {
      await this.checkLabels(data);
      const feeds = { ...data, [rate]: filled("float32", [], learningRate) };
      const results = await this.run("step", feeds, 2 + following.size);
      for (const [name, output] of following) {
        this.state[name].dispose();
        this.state[name] = results[output];
      }
      return { loss: Number(results[loss].data[0]), applied: Boolean(results[applied].data[0]) };
    });
  }

  /** The loss that the exported model would have on this batch: without Dropout, and with the running statistics. */
  async evaluate(batch: Batch): Promise<number> {
    const [data, { loss }] = [this.checked(batch), this.signature];
    return this.inTurn(async () => {
      if (!this.sessions.has("evaluate")) this.sessions.set("evaluate", await this.open(this.evaluationModel()));
      await this.checkLabels(data);
      return Number((await this.run("evaluate", data))[loss].data[0]);
    });
  }

  /** The source's outputs by name, with the present weights. The batch may hold its targets. */
  async predict(batch: Batch): Promise<Record<string, Tensor>> {
    const { model, fed } =
      this.inference ?? fail("predict needs the model that export --weights inputs writes. Give the option inference.");
    const inputs = new Map([...model.inputs].filter(([name]) => !fed.includes(name)));
    const given = Object.entries(batch ?? {}).filter(
      ([name]) => inputs.has(name) || !this.signature.data.includes(name),
    );
    const data = checked(Object.fromEntries(given), inputs, this.signature);
    return this.inTurn(async () => {
      if (!this.sessions.has("predict")) this.sessions.set("predict", await this.open(model));
      const weights = Object.fromEntries(fed.map((name) => [name, this.state[name]]));
      return this.sessions.get("predict")!.run({ ...weights, ...tensorsOf(this.ort, data) });
    });
  }

  /** The state as a file, for `export`, `fit --state` or another trainer. */
  save(): Promise<Uint8Array<ArrayBuffer>> {
    return this.inTurn(async () => {
      const state: HostTensors = {};
      for (const [name, tensor] of Object.entries(this.state))
        state[name] = { type: tensor.type, dims: tensor.dims, data: await tensor.getData(true) } as HostTensor;
      return encodeState(state, this.signature);
    });
  }

  /** Free the sessions and the state, once the earlier calls are done. */
  dispose(): Promise<void> {
    return inTurn(async () => {
      if (this.isDisposed) return;
      this.isDisposed = true;
      for (const tensor of Object.values(this.state)) tensor.dispose();
      for (const session of this.sessions.values()) await session.release();
    });
  }

  private inTurn<T>(work: () => Promise<T>): Promise<T> {
    return inTurn(() => (this.isDisposed ? fail("this trainer was disposed of. Load another.") : work()));
  }

  private checked(batch: Batch): HostTensors {
    const { model, signature } = this;
    return checked(batch, new Map(signature.data.map((name) => [name, model.inputs.get(name)!])), signature);
  }

  /** A GPU reports no bad index. Where the file does not tell the number of classes, a run counts them. */
  private async checkLabels(data: HostTensors): Promise<void> {
    const { labels: terms, ignored } = this.signature;
    for (const labels of terms) {
      const [[low, high], { target, scores, axis, classes }] = [labelRange(data, labels, ignored), labels];
      if (!classes && high >= (this.classes.get(scores) ?? 1))
        this.classes.set(scores, (await this.shapeOf(scores, data)).at(axis)!);
      if (low < 0) fail(`'${target}' holds the label ${low}. Count from 0, and use ${ignored} for no label.`);
      if (high >= (this.classes.get(scores) ?? 1))
        fail(
          `'${target}' holds the label ${high}, but '${scores}' has ${this.classes.get(scores)} classes. Count from 0.`,
        );
    }
  }

  private async shapeOf(value: string, data: HostTensors): Promise<readonly number[]> {
    const { labels, ignored, rate } = this.signature;
    const feeds = { ...data, [rate]: filled("float32", []) };
    for (const { target } of labels) feeds[target] = filled(data[target].type, data[target].dims, ignored);
    const results = await this.run("step", feeds);
    for (const tensor of Object.values(results)) tensor.dispose();
    return results[value].dims;
  }

  private evaluationModel(): Model {
    const { loss, seed, step } = this.signature;
    const { model: proto, read } = forwardPass(this.model.proto, loss);
    const isMasked = seed !== undefined && read.has(seed) && !step.has_noise;
    if (isMasked || Object.keys(step.statistics).some((name) => !read.has(name))) {
      const [kept, option] = isMasked
        ? ["Dropout", "--dropout off"]
        : ["each batch's statistics", "--batchnorm frozen"];
      fail(`this step model always computes with ${kept}, unlike its export. Use predict, or write it with ${option}.`);
    }
    return { ...this.model, proto };
  }

  private open(model: Model): Promise<Session> {
    return Session.open(this.ort, model, this.options);
  }

  private run(use: "step" | "evaluate", data: HostTensors, outputs?: number): Promise<Tensors> {
    const session = this.sessions.get(use)!;
    return session.run(session.taken({ ...this.state, ...tensorsOf(this.ort, data) }), outputs);
  }
}
