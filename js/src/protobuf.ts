/** Protobuf messages without a schema. What is not asked for is neither parsed nor changed. */
import { PbfReader, PbfWriter } from "pbf";

const LENGTH_DELIMITED = 2;
const decoder = new TextDecoder();

type Content = string | number | Message;

export class Message {
  /** Each field's bytes with its tag, and the part of them that is its value. */
  readonly #fields: { tag: number; whole: Uint8Array; value: Uint8Array }[] = [];

  constructor(readonly bytes: Uint8Array = new Uint8Array()) {
    const reader = new PbfReader(bytes);
    for (let start = 0; start < bytes.length; start = reader.pos) {
      const key = reader.readVarint();
      let value = bytes.subarray(reader.pos);
      if ((key & 7) === LENGTH_DELIMITED) value = reader.readBytes();
      else reader.skip(key);
      if (reader.pos > bytes.length) throw new RangeError("the message is cut short");
      this.#fields.push({ tag: key >>> 3, whole: bytes.subarray(start, reader.pos), value });
    }
  }

  messages(tag: number): Message[] {
    return this.#values(tag).map((value) => new Message(value));
  }

  message(tag: number): Message | undefined {
    return this.messages(tag).at(-1);
  }

  strings(tag: number): string[] {
    return this.#values(tag).map((value) => decoder.decode(value));
  }

  string(tag: number): string {
    return this.strings(tag).at(-1) ?? "";
  }

  /** onnx.proto does not pack its sizes. */
  integers(tag: number): number[] {
    return this.#values(tag).map((value) => new PbfReader(value).readVarint(true));
  }

  integer(tag: number): number | undefined {
    return this.integers(tag).at(-1);
  }

  /** A copy in which these fields, by tag, have other contents. */
  with(changes: Record<number, Content | Content[]>): Message {
    const writer = new PbfWriter();
    for (const { whole } of this.#fields.filter(({ tag }) => !(tag in changes))) {
      writer.realloc(whole.length);
      writer.buf.set(whole, writer.pos);
      writer.pos += whole.length;
    }
    for (const [tag, contents] of Object.entries(changes))
      for (const content of [contents].flat())
        if (typeof content === "string") writer.writeStringField(+tag, content);
        else if (typeof content === "number") writer.writeVarintField(+tag, content);
        else writer.writeBytesField(+tag, content.bytes);
    return new Message(writer.finish());
  }

  #values(tag: number): Uint8Array[] {
    return this.#fields.filter((field) => field.tag === tag).map((field) => field.value);
  }
}
