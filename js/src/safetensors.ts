/** A safetensors file is the length of a JSON header in 8 bytes, that header, and then each tensor's bytes. */
import { fail } from "./errors.js";
import { read, type Source, subjectOf } from "./files.js";
import { bytesOf, fromBytes, type HostTensor, TYPES, typeWith } from "./tensors.js";

const WORD = 8;

type Tensors = Record<string, HostTensor>;
type Metadata = Record<string, string>;
type Entry = { dtype: string; shape: readonly number[]; data_offsets: [number, number] };

/** The tensors of a safetensors file by name, such as a data set or a saved state. */
export async function readTensors(source: Source): Promise<Tensors> {
  return decode(await read(source), subjectOf(source, "the file")).tensors;
}

export function decode(file: Uint8Array, subject: string): { tensors: Tensors; metadata: Metadata } {
  try {
    const start = WORD + Number(new DataView(file.buffer, file.byteOffset, file.length).getBigUint64(0, true));
    if (start > file.length) throw new RangeError("it has no whole header");
    const { __metadata__: metadata, ...entries } = JSON.parse(new TextDecoder().decode(file.subarray(WORD, start)));
    const tensors = Object.entries<Entry>(entries).map(
      ([
        name,
        {
          dtype,
          shape,
          data_offsets: [from, to],
        },
      ]) => {
        const type = typeWith("code", dtype) ?? fail(`onnxruntime has no ${dtype} in JavaScript`);
        return [name, fromBytes(type, shape, file.subarray(start + from, start + to))];
      },
    );
    return { tensors: Object.fromEntries(tensors), metadata: metadata ?? {} };
  } catch (error) {
    fail(`cannot read ${subject}: ${(error as Error).message}. Give a whole safetensors file.`, error);
  }
}

export function encode(tensors: Tensors, metadata: Metadata): Uint8Array<ArrayBuffer> {
  // With the widest types first, every tensor is aligned.
  const sorted = Object.entries(tensors).sort(([, a], [, b]) => b.data.BYTES_PER_ELEMENT - a.data.BYTES_PER_ELEMENT);
  const entries: Record<string, Entry> = {};
  let end = 0;
  for (const [name, { type, dims, data }] of sorted)
    entries[name] = { dtype: TYPES[type].code, shape: dims, data_offsets: [end, (end += data.byteLength)] };
  const header = new TextEncoder().encode(JSON.stringify({ __metadata__: metadata, ...entries }));
  const start = WORD + Math.ceil(header.length / WORD) * WORD;
  const file = new Uint8Array(start + end).fill(" ".charCodeAt(0), WORD, start);
  new DataView(file.buffer).setBigUint64(0, BigInt(start - WORD), true);
  file.set(header, WORD);
  for (const [name, { data }] of sorted) file.set(bytesOf(data), start + entries[name].data_offsets[0]);
  return file;
}
