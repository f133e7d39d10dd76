/** A file or a batch is bad. The message gives the cause and the remedy. */
export class AutodiffError extends Error {
  override name = "AutodiffError";
}

export function fail(message: string, cause?: unknown): never {
  throw new AutodiffError(message, { cause });
}

export function listed(names: readonly string[]): string {
  const shown = names.slice(0, 3).map((name) => `'${name}'`);
  return shown.join(", ") + (names.length > shown.length ? ` and ${names.length - shown.length} more` : "");
}
