// Follows a run again after its page was reloaded.
// Jupyter then drops the cell's output, and loads no widget while the kernel is busy. But the server still
// broadcasts the kernel's messages, so a snapshot can listen for its own. Nothing is ever sent.
import { unpack } from "./unpack.js";

// The server's binary message: the number of parts, their offsets, then the JSON and the buffers.
function parse(data) {
  if (typeof data === "string") return JSON.parse(data);
  const view = new DataView(data);
  const offsets = Array.from({ length: view.getUint32(0) }, (_, index) => view.getUint32(4 + 4 * index));
  const [json, ...buffers] = offsets.map((offset, index) => data.slice(offset, offsets[index + 1]));
  return { ...JSON.parse(new TextDecoder().decode(json)), buffers };
}

export function reconnect({ kernel, key, onFrame, onReport, onKernelGone }) {
  const config = document.getElementById("jupyter-config-data");
  if (!config || !kernel) return;
  // Always the server of this page, which knows the user by their cookie.
  const url = new URL(`${JSON.parse(config.textContent).baseUrl}api/kernels/${encodeURIComponent(kernel)}/channels`, location.href);
  url.protocol = url.protocol.replace("http", "ws");
  url.search = `session_id=nbtrain-${Math.random().toString(36).slice(2)}`;
  const socket = new WebSocket(url);
  socket.binaryType = "arraybuffer";
  socket.onmessage = ({ data }) => {
    const { header, content, buffers } = parse(data);
    const html = content.data?.["text/html"];
    if (content.comm_id === key && header.msg_type === "comm_close") {
      socket.close();
    } else if (content.comm_id === key && buffers?.length) {
      onFrame(unpack(buffers[0]));
    } else if (html?.startsWith?.(`<div data-nbtrain-replaces="${key}">`)) {
      socket.close();
      onReport(html);
    } else if (header.msg_type === "shutdown_reply" || ["restarting", "dead"].includes(content.execution_state)) {
      socket.close();
      onKernelGone();
    }
  };
}
