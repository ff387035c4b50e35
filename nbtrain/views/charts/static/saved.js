// The dashboard in plain HTML: each block that holds a frame swaps its stand-in for charts.
import { Dashboard } from "./dashboard.js";
import { inflate, unpack } from "./unpack.js";

// Shared by every copy of this script in the page.
const mounted = (window.nbtrainMounted ??= new Set());

async function upgrade(block) {
  if (block.upgraded || typeof DecompressionStream === "undefined") return;
  block.upgraded = true;
  const key = block.dataset.nbtrainKey;
  const standIn = block.querySelector(".nbd-stand-in");
  // A snapshot is replaced every few seconds. Its dashboard moves to the new block, zoom and all.
  const earlier = [...mounted].find((entry) => entry.key === key && !entry.block.isConnected);
  mounted.delete(earlier);
  const board = earlier?.board ?? new Dashboard(block);
  mounted.add({ key, block, board });
  block.append(board.node);
  const display = (ready) => {
    standIn.style.display = ready ? "none" : "";
    board.node.style.display = ready ? "" : "none";
  };
  display(Boolean(earlier));
  const message = unpack(await inflate(block.dataset.nbtrainFrame));
  display(true);
  board.show(message);
}

// Charts of outputs that were cleared would otherwise live as long as the page.
function sweep() {
  for (const entry of mounted) {
    const { block, board } = entry;
    if (block.isConnected) continue;
    mounted.delete(entry);
    board.destroy();
    block.upgraded = false;
    // Some front ends take a cell out of the page while it is out of sight, and bring it back.
    const back = new ResizeObserver(() => {
      if (!block.isConnected) return;
      back.disconnect();
      requestAnimationFrame(() => upgrade(block));
    });
    back.observe(block);
  }
}

// Some front ends run a script away from its output, and some put an output in a shadow tree.
for (const root of [document.currentScript?.parentElement, document]) root?.querySelectorAll("[data-nbtrain-frame]").forEach(upgrade);
sweep();
