// What every card with a uPlot in it shares: the x axis, the crosshair and dragging to zoom.
import uPlot from "uplot";
import { element } from "./dom.js";
import { clockTime, roundTicks, shortCount, timeTicks } from "./format.js";

// uPlot scales a font for dense screens, and can read only a whole number of pixels.
const AXIS_FONT = '10px system-ui, -apple-system, "Segoe UI", Roboto, sans-serif';
const ruler = Object.assign(document.createElement("canvas").getContext("2d"), { font: AXIS_FONT });

export class Plot {
  constructor(board, timed) {
    this.board = board;
    this.timed = timed;
    this.title = element("span", "title");
    this.aside = element("span", "aside");
    this.controls = element("span", "controls");
    this.canvas = element("div", "canvas");
    this.canvas.setAttribute("role", "img");
    this.legend = element("div", "legend");
    const head = element("div", "card-head", this.title, this.aside, this.controls);
    this.node = element("section", "card", head, this.canvas, this.legend);
  }

  name(title) {
    this.title.textContent = this.title.title = this.node.dataset.title = title;
    this.canvas.setAttribute("aria-label", `Chart: ${title}`);
  }

  // `shape` says what the series are; the uPlot is rebuilt only when it changes.
  render(shape, data, height, options) {
    const size = { width: this.canvas.clientWidth, height };
    this.node.dataset.range = this.xRange.join(" ");
    if (!size.width) return;
    if (shape !== this.shape) {
      this.destroy();
      this.shape = shape;
      this.plot = new uPlot({ ...size, ...this.options(options()) }, data, this.canvas);
      this.listen(this.plot.over);
      return;
    }
    this.plot.batch(() => {
      if (size.width !== this.plot.width || height !== this.plot.height) this.plot.setSize(size);
      this.plot.setData(data);
    });
  }

  options({ yAxis, ...own }) {
    const { board } = this;
    const axis = {
      stroke: () => board.colour("muted"),
      font: AXIS_FONT,
      ticks: { show: false },
      grid: { stroke: () => board.colour("grid"), width: 1 },
      gap: 5,
    };
    const xAxis = {
      size: 20,
      grid: { show: false },
      splits: (plot, _, min, max) => {
        const count = Math.max(plot.bbox.width / uPlot.pxRatio / (max > 1e5 ? 64 : 48), 2);
        return this.timed ? timeTicks(min, max, count) : roundTicks(min, max, count, 1);
      },
      values: (_, ticks) => ticks.map((x) => (this.timed ? clockTime(x) : shortCount(x, ticks[1] - ticks[0]))),
    };
    return {
      legend: { show: false },
      padding: [8, 12, 0, 0],
      cursor: { x: false, y: false, points: { show: false }, drag: { setScale: false, dist: 4 }, bind: { dblclick: () => null } },
      scales: { x: { time: false, range: () => this.xRange }, y: { range: () => this.yRange } },
      axes: [{ ...axis, ...xAxis }, { ...axis, size: (_, labels) => this.widthOf(labels), ...yAxis }],
      hooks: { draw: [(plot) => this.decorate(plot)], setSelect: [(plot) => this.selected(plot)] },
      ...own,
    };
  }

  // It only grows, so that the chart does not shift when the ticks change.
  widthOf(labels) {
    const widest = Math.max(0, ...(labels ?? []).map((label) => ruler.measureText(label).width));
    return (this.axisWidth = Math.max(this.axisWidth ?? 34, Math.ceil(widest) + 8));
  }

  listen(over) {
    this.crosshair = element("div", "crosshair");
    this.crosshair.hidden = true;
    over.append(this.crosshair);
    over.addEventListener("pointermove", ({ clientX, clientY }) => this.board.point({ card: this, clientX, clientY }));
    over.addEventListener("pointerleave", () => this.board.point(null));
    over.addEventListener("dblclick", () => this.board.zoomTo(null));
  }

  selected(plot) {
    const { left, width } = plot.select;
    if (width < 4) return;
    const range = [left, left + width].map((at) => plot.posToVal(at, "x"));
    plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
    this.board.zoomTo(range, this.timed);
  }

  // The pointer's x in the data's terms, and its height from 0 at the top to 1.
  locate({ clientX, clientY }) {
    const box = this.plot.over.getBoundingClientRect();
    const [min, max] = this.xRange;
    return { x: min + ((clientX - box.left) / box.width) * (max - min), down: (clientY - box.top) / box.height };
  }

  // Moves the crosshair, with a dot at each [x, y, colour]. A null `x` takes it away.
  cross(x, dots = []) {
    if (!this.plot) return;
    const across = (value) => (100 * (value - this.xRange[0])) / (this.xRange[1] - this.xRange[0]);
    const up = (value) => (100 * (value - this.yRange[0])) / (this.yRange[1] - this.yRange[0]);
    const inside = (percent) => percent >= -0.5 && percent <= 100.5;
    this.crosshair.hidden = x == null || !inside(across(x));
    if (this.crosshair.hidden) return;
    const rule = element("div", "rule");
    rule.style.left = `${across(x)}%`;
    const marks = dots.filter(([at, y]) => inside(across(at)) && inside(up(y))).map(([at, y, colour]) => {
      const dot = element("div", "dot");
      Object.assign(dot.style, { left: `${across(at)}%`, bottom: `${up(y)}%`, background: `var(--nbt-${colour})` });
      return dot;
    });
    this.crosshair.replaceChildren(rule, ...marks);
  }

  destroy() {
    this.plot?.destroy();
    this.plot = this.shape = null;
  }
}
