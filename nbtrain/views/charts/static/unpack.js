// The bytes that packing.py writes, as objects and typed arrays.

export function unpack(data) {
  // Colab hands over an ArrayBuffer where JupyterLab gives a DataView. The copy also aligns the arrays.
  const buffer = ArrayBuffer.isView(data)
    ? data.buffer.slice(data.byteOffset, data.byteOffset + data.byteLength)
    : data;
  if (!buffer?.byteLength) return null;
  const length = new DataView(buffer).getUint32(0, true);
  const header = new TextDecoder().decode(new Uint8Array(buffer, 4, length));
  return JSON.parse(header, function (key, value) {
    if (!key.startsWith("$")) return value;
    const [offset, count, size] = value.split(" ").map(Number);
    this[key.slice(1)] = new (size === 8 ? Float64Array : Float32Array)(buffer, 4 + length + offset, count);
  });
}

export async function inflate(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).arrayBuffer();
}
