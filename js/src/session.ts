/** Running a model on onnxruntime. What WebGPU needs lives here. */
import type { InferenceSession, InferenceSessionFactory, Tensor, TensorConstructor } from "onnxruntime-common";

import { fail } from "./errors.js";
import type { Model } from "./model.js";
import type { HostTensor } from "./tensors.js";

/** The module `onnxruntime-web` in any of its builds, or `onnxruntime-node`. */
export interface Runtime {
  readonly InferenceSession: InferenceSessionFactory;
  readonly Tensor: TensorConstructor;
  readonly env?: { readonly wasm?: { readonly proxy?: boolean }; readonly webgpu?: { readonly device?: unknown } };
}

export type Tensors = Record<string, Tensor>;

interface Device {
  pushErrorScope(kind: string): void;
  popErrorScope(): Promise<{ message: string } | null>;
}

const HELD_BY_WEBGPU = ["float32", "int32"];
const GPU_ERRORS = ["validation", "out-of-memory", "internal"];

export class Session {
  private constructor(
    private readonly inner: InferenceSession,
    private readonly device?: Device,
  ) {}

  /** `resident` has the type of each output that is to stay on a GPU. */
  static async open(
    ort: Runtime,
    { proto, externalData, subject }: Model,
    options: InferenceSession.SessionOptions,
    resident: [output: string, type: string][] = [],
  ): Promise<Session> {
    const provider = await webGpuIn(options);
    const held = resident.filter(([, type]) => provider && HELD_BY_WEBGPU.includes(type));
    const preferredOutputLocation = Object.fromEntries(held.map(([output]) => [output, "gpu-buffer" as const]));
    const inner = await ort.InferenceSession.create(proto.bytes, {
      // The default build uploads a CPU's result into a buffer that queued shaders still use. This mode shares none.
      ...(provider && { executionMode: "parallel" as const }),
      ...options,
      externalData,
      preferredOutputLocation,
    }).catch((error) => fail(`onnxruntime cannot load ${subject}: ${error.message ?? error}`, error));
    return new Session(inner, provider && ((provider.device ?? (await ort.env?.webgpu?.device)) as Device | undefined));
  }

  /** Those of `tensors` that the model takes. */
  taken(tensors: Tensors): Tensors {
    return Object.fromEntries(
      this.inner.inputNames.flatMap((name) => (name in tensors ? [[name, tensors[name]]] : [])),
    );
  }

  /** Gives the first `count` outputs, since onnxruntime-node 1.22 misnames any other choice of them. */
  async run(feeds: Tensors, count?: number): Promise<Tensors> {
    // onnxruntime-web's default build gives zeros where the GPU refused a shader or a buffer, so we ask the GPU.
    for (const kind of GPU_ERRORS) this.device?.pushErrorScope(kind);
    const [outcome] = await Promise.allSettled([this.inner.run(feeds, this.inner.outputNames.slice(0, count))]);
    const error = (await Promise.all(GPU_ERRORS.map(() => this.device?.popErrorScope()))).find(Boolean);
    if (outcome.status === "rejected") throw outcome.reason;
    if (!error) return outcome.value;
    for (const tensor of Object.values(outcome.value)) tensor.dispose();
    fail(`this GPU cannot run the model. Use the provider "wasm". WebGPU says: ${error.message}`, error);
  }

  release(): Promise<void> {
    return this.inner.release();
  }
}

export function tensorsOf(ort: Runtime, hosted: Record<string, HostTensor>): Tensors {
  return Object.fromEntries(Object.entries(hosted).map(([name, x]) => [name, new ort.Tensor(x.type, x.data, x.dims)]));
}

/** WebGPU's options, if it will be the provider. Without an adapter, onnxruntime goes on to the next one. */
async function webGpuIn({ executionProviders }: InferenceSession.SessionOptions) {
  const gpu = (globalThis.navigator as { gpu?: { requestAdapter(): Promise<unknown> } } | undefined)?.gpu;
  const [first] = executionProviders ?? [];
  const provider: { name: string; device?: unknown } | undefined = typeof first === "string" ? { name: first } : first;
  return provider?.name === "webgpu" && (await gpu?.requestAdapter()) ? provider : undefined;
}
