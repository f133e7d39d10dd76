/** Reading files, from the network or the disk. */
import { fail } from "./errors.js";

/** A URL, a path in Node, or the file's content. */
export type Source = string | URL | Blob | ArrayBuffer | Uint8Array;

// Asked for in this way, Node's modules stay out of a bundler's sight.
const fs = globalThis.process?.getBuiltinModule?.("node:fs/promises");
const urls = globalThis.process?.getBuiltinModule?.("node:url");

export function urlOf(source: Source): URL | undefined {
  if (typeof source !== "string") return source instanceof URL ? source : undefined;
  const isPath = urls && !/^(https?|file|blob|data):/.test(source);
  return isPath
    ? urls.pathToFileURL(source)
    : new URL(source, globalThis.document?.baseURI ?? globalThis.location?.href);
}

/** What a message calls it. */
export function subjectOf(source: Source, otherwise: string): string {
  return typeof source === "string" || source instanceof URL ? String(source) : otherwise;
}

export async function read(source: Source): Promise<Uint8Array> {
  if (source instanceof Uint8Array) return source;
  if (source instanceof ArrayBuffer) return new Uint8Array(source);
  if (source instanceof Blob) return new Uint8Array(await source.arrayBuffer());
  const url = urlOf(source) ?? fail(`expected a URL, a path or a file's content, not ${source}.`);
  try {
    if (fs && url.protocol === "file:") return await fs.readFile(url);
    const response = await fetch(url);
    if (!response.ok) throw new Error(`status ${response.status}`);
    return new Uint8Array(await response.arrayBuffer());
  } catch (error) {
    fail(`cannot read ${source} (${(error as Error).message}). Check where the file is.`, error);
  }
}
