export type { Batch, Values } from "./batch.js";
export { AutodiffError } from "./errors.js";
export type { Source } from "./files.js";
export { readTensors } from "./safetensors.js";
export type { Runtime } from "./session.js";
export type { HostTensor } from "./tensors.js";
export { type Options, type Outcome, Trainer } from "./trainer.js";
