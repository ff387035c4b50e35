// The layer-by-step heat map, of gradient norms or of update-to-weight ratios.
import uPlot from "uplot";
import { button, element, press, refill, swatch } from "./dom.js";
import { number, whole } from "./format.js";
import { Plot } from "./plot.js";
import { nearest, quantile } from "./series.js";

const MEASURES = {
  grad_norm: ["norm", "The L2 norm of the layer's gradient"],
  update_ratio: ["update / weight", "The size of the layer's update over the size of its weights"],
};

function blend(stops, share) {
  const position = Math.min(Math.max(share, 0), 1) * (stops.length - 1);
  const index = Math.min(Math.floor(position), stops.length - 2);
  const channel = (at) => {
    const [from, to] = [index, index + 1].map((stop) => parseInt(stops[stop].slice(at, at + 2), 16));
    return Math.round(from + (to - from) * (position - index));
  };
  return `rgb(${[1, 3, 5].map(channel)})`;
}

export class HeatMap extends Plot {
  constructor(board) {
    super(board, false);
    this.name("Gradients by layer");
    this.buttons = Object.entries(MEASURES).map(([measure, [label, hint]]) => {
      const node = button(label, hint, () => {
        board.settings.measure = measure;
        board.draw();
      });
      this.controls.append(node);
      return [measure, node];
    });
  }

  draw(heat) {
    this.heat = heat;
    const { measure: chosen } = this.board.settings;
    this.measure = heat[chosen] ? chosen : "grad_norm";
    for (const [measure, node] of this.buttons) {
      node.hidden = !heat.update_ratio;
      press(node, measure === this.measure);
    }
    const count = heat.rows.length;
    this.cells = heat[this.measure];
    const positive = this.cells.filter((value) => value > 0 && value < Infinity);
    const [low, high] = positive.length ? [quantile(positive, 0.02), quantile(positive, 1)] : [1, 1];
    // At least a decade, or mere noise would span every colour.
    const widen = Math.max(Math.sqrt((10 * low) / high), 1);
    this.limits = [low / widen, high * widen];
    this.xRange = this.board.rangeFor(false, []);
    this.yRange = [0, count];
    const yAxis = {
      grid: { show: false },
      splits: () => this.heat.rows.map((_, row) => row + 0.5),
      values: () => [...this.heat.labels].reverse(),
      filter: (_, ticks) => ticks,
      space: 1,
    };
    const height = 28 + count * Math.min(Math.max(Math.floor(120 / count), 12), 28);
    this.render(count, [this.xRange, [0, 0]], height, () => ({ series: [{}, { paths: () => null, points: { show: false } }], yAxis }));
    this.drawLegend();
  }

  drawLegend() {
    const [low, high] = this.limits.map((limit) => number(limit, 2));
    const [zero, nonFinite] = [this.cells.includes(0), this.cells.includes(Infinity)];
    refill(this.legend, [low, high, zero, nonFinite], () => {
      const ramp = element("span", "ramp");
      ramp.style.background = `linear-gradient(90deg, ${this.board.ramp})`;
      return [
        element("span", "key", low, ramp, high),
        ...(zero ? [element("span", "key", swatch("border", "box"), "zero")] : []),
        ...(nonFinite ? [element("span", "key", swatch("critical", "box"), "not finite")] : []),
      ];
    });
  }

  fillOf(value) {
    if (value === Infinity) return this.board.colour("critical");
    if (value === 0) return this.board.colour("border");
    const [low, high] = this.limits.map(Math.log);
    return blend(this.board.ramp, (Math.log(value) - low) / (high - low));
  }

  decorate(plot) {
    const { ctx, bbox } = plot;
    const { x, rows } = this.heat;
    // A column reaches halfway to each neighbour. The last one stops short of steps that have no sample yet.
    const end = x.length > 1 ? x.at(-1) + (this.board.running ? 1 : 2) * (x.at(-1) - x.at(-2)) : this.xRange[1];
    const edge = (column) => {
      if (column === 0) return bbox.left;
      if (column === x.length) return Math.round(plot.valToPos(end, "x", true));
      return Math.round(plot.valToPos((x[column - 1] + x[column]) / 2, "x", true));
    };
    const top = (row) => Math.round(bbox.top + (bbox.height * row) / rows.length);
    ctx.save();
    ctx.beginPath();
    ctx.rect(bbox.left, bbox.top, bbox.width, bbox.height);
    ctx.clip();
    // Non-finite cells go last and are widened, so that no neighbour covers one.
    for (const nonFinite of [false, true]) {
      this.cells.forEach((value, index) => {
        if (Number.isNaN(value) || (value === Infinity) !== nonFinite) return;
        const [row, column] = [Math.floor(index / x.length), index % x.length];
        const [left, right] = [edge(column), edge(column + 1)];
        if (right < left) return;
        ctx.fillStyle = this.fillOf(value);
        ctx.fillRect(left, top(row), Math.max(right - left, nonFinite ? 2 * uPlot.pxRatio : 0), top(row + 1) - top(row) - 1);
      });
    }
    ctx.restore();
  }

  follow(x) {
    this.cross(x);
  }

  describe({ x, down }) {
    const { heat } = this;
    const row = Math.min(Math.max(Math.floor(down * heat.rows.length), 0), heat.rows.length - 1);
    const column = nearest(heat.x, x);
    const rows = Object.entries(MEASURES).flatMap(([measure, [label]]) => {
      const value = heat[measure]?.[row * heat.x.length + column] ?? NaN;
      return Number.isNaN(value) ? [] : [["", label, value === Infinity ? "not finite" : number(value, 3), ""]];
    });
    const tensors = heat.tensors[row] > 1 ? ` (${heat.tensors[row]} tensors)` : "";
    return { x: heat.x[column], heading: `${heat.rows[row]}${tensors}, step ${whole(heat.x[column])}`, rows };
  }
}
