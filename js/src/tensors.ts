/** The types of numbers, as onnxruntime, ONNX and safetensors name them. */
import type { Tensor } from "onnxruntime-common";

export const TYPES = {
  float32: { onnx: 1, code: "F32", Numbers: Float32Array },
  uint8: { onnx: 2, code: "U8", Numbers: Uint8Array },
  int8: { onnx: 3, code: "I8", Numbers: Int8Array },
  uint16: { onnx: 4, code: "U16", Numbers: Uint16Array },
  int16: { onnx: 5, code: "I16", Numbers: Int16Array },
  int32: { onnx: 6, code: "I32", Numbers: Int32Array },
  int64: { onnx: 7, code: "I64", Numbers: BigInt64Array },
  bool: { onnx: 9, code: "BOOL", Numbers: Uint8Array },
  float16: { onnx: 10, code: "F16", Numbers: Uint16Array },
  float64: { onnx: 11, code: "F64", Numbers: Float64Array },
  uint32: { onnx: 12, code: "U32", Numbers: Uint32Array },
  uint64: { onnx: 13, code: "U64", Numbers: BigUint64Array },
} as const;

export type Type = keyof typeof TYPES;

/** A tensor in main memory. For float16, `data` holds the bits. */
export interface HostTensor {
  readonly type: Type;
  readonly data: Tensor.DataTypeMap[Type];
  readonly dims: readonly number[];
}

export function typeWith(key: "onnx" | "code", value: unknown): Type | undefined {
  return (Object.keys(TYPES) as Type[]).find((type) => TYPES[type][key] === value);
}

export function sizeOf(dims: readonly number[]): number {
  return dims.reduce((size, dim) => size * dim, 1);
}

export function filled(type: Type, dims: readonly number[], fill = 0): HostTensor {
  const data = new TYPES[type].Numbers(sizeOf(dims));
  if (fill) data.fill((type.endsWith("int64") ? BigInt(fill) : fill) as never);
  return { type, data, dims };
}

export function bytesOf({ buffer, byteOffset, byteLength }: ArrayBufferView): Uint8Array {
  return new Uint8Array(buffer, byteOffset, byteLength);
}

/** It is a copy, since `bytes` need not be aligned. */
export function fromBytes(type: Type, dims: readonly number[], bytes: Uint8Array): HostTensor {
  const { Numbers } = TYPES[type];
  if (bytes.length !== sizeOf(dims) * Numbers.BYTES_PER_ELEMENT) throw new RangeError("a tensor's bytes do not fit it");
  return { type, data: new Numbers(new Uint8Array(bytes).buffer), dims };
}
