// A safetensors file is the length of a JSON header in 8 bytes, that header, and then each tensor's bytes.
const TYPES = [
  { code: "F32", type: "float32", Numbers: Float32Array },
  { code: "F64", type: "float64", Numbers: Float64Array },
  { code: "I32", type: "int32", Numbers: Int32Array },
  { code: "I64", type: "int64", Numbers: BigInt64Array },
];

export async function readTensors(url, Tensor) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`cannot fetch ${url} (${response.status}). Run "make browser" to write it.`);
  const file = await response.arrayBuffer();
  const start = 8 + Number(new DataView(file).getBigUint64(0, true));
  const { __metadata__: metadata, ...entries } = JSON.parse(new TextDecoder().decode(file.slice(8, start)));
  const tensors = {};
  for (const [name, { dtype, shape, data_offsets: [from, to] }] of Object.entries(entries)) {
    const { type, Numbers } = TYPES.find(({ code }) => code === dtype);
    tensors[name] = new Tensor(type, new Numbers(file.slice(start + from, start + to)), shape);
  }
  return { tensors, metadata };
}

/** The `metadata` of the starting state says which model the weights belong to. */
export function writeTensors(tensors, metadata) {
  const entries = { __metadata__: metadata };
  let end = 0;
  for (const [name, { type, dims, data }] of Object.entries(tensors)) {
    const { code } = TYPES.find((known) => known.type === type);
    entries[name] = { dtype: code, shape: dims, data_offsets: [end, end + data.byteLength] };
    end += data.byteLength;
  }
  const header = new TextEncoder().encode(JSON.stringify(entries));
  return new Blob([BigUint64Array.of(BigInt(header.length)), header, ...Object.values(tensors).map(({ data }) => data)]);
}
