// One panel of a frame: its lines with their bands, or a stack of phases.
import uPlot from "uplot";
import { button, element, press, refill, swatch } from "./dom.js";
import { clockTime, logTicks, quantity, roundTicks, whole } from "./format.js";
import { markAbove, markNonFinite, markLevel, markPoints, markSkipped } from "./marks.js";
import { Plot } from "./plot.js";
import { nearest, pointsFor, quantile, smooth, stackUp, thinned, valuesWithin } from "./series.js";
import { chartSettings } from "./settings.js";

const CHART_HEIGHT = 124;
// As in history.py and frame.py.
const MAX_POINTS = 384;
const MAX_STACK_POINTS = 96;
// A line with no more points than this in view, such as a validation loss, shows each as a dot.
const FEW_POINTS = 24;
const NON_FINITE = { nan: "NaN", inf: "∞" };

export class Chart extends Plot {
  constructor(board, panel) {
    super(board, panel.timed);
    this.settings = chartSettings(board.settings, panel.key);
    this.value = element("span", "value");
    this.logButton = button("log", "Logarithmic scale", () => {
      this.settings.log = !this.settings.log;
      board.draw();
    });
    this.controls.append(...(panel.stacked ? [] : [this.logButton]), this.value);
  }

  draw(panel) {
    const { frame, settings: { zoom, smoothing } } = this.board;
    this.panel = panel;
    this.name(panel.title);
    this.aside.textContent = this.aside.title = panel.source ?? "";
    press(this.logButton, this.settings.log);
    this.lines = panel.lines.map((line, index) => {
      const complete = panel.timed || line.planned || line.behind;
      let overview = complete ? line.points : thinned(line.points, zoom ?? frame.span, panel.stacked ? MAX_STACK_POINTS : MAX_POINTS);
      // Of a stack, only the total has a band.
      if (panel.stacked && index) overview = { ...overview, low: undefined, high: undefined };
      const points = pointsFor(overview, line.recent, zoom, frame.span?.[1]);
      const smoothed = panel.noisy && smoothing && points.y.length > FEW_POINTS;
      const shown = !this.settings.hidden.has(line.label);
      return { ...line, ...points, shown, smoothed, drawn: smoothed ? smooth(points.y, 1 - 50 ** -smoothing) : points.y };
    });
    this.xRange = this.board.rangeFor(this.timed, this.lines);
    const shape = JSON.stringify(panel.lines.map((line) => [line.colour, line.dashed]));
    if (panel.stacked) this.render(shape, this.stackData(), CHART_HEIGHT, () => this.stackOptions());
    else this.render(shape, this.lineData(), CHART_HEIGHT, () => this.lineOptions());
    this.drawLegend();
  }

  scaled(value) {
    return !this.settings.log ? value : value > 0 ? Math.log10(value) : null;
  }

  backToFront() {
    return [...this.lines.filter((line) => line.behind), ...this.lines.filter((line) => !line.behind)];
  }

  // Each line is three series: its band's top, its band's bottom, and itself.
  lineData() {
    const tables = this.backToFront().map((line) => {
      const raw = line.smoothed ? line.y : [];
      const columns = line.shown ? [line.high ?? raw, line.low ?? [], line.drawn] : [[], [], []];
      return [Array.from(line.x), ...columns.map((values) => Array.from(line.x, (_, i) => (i < values.length ? this.scaled(values[i]) : null)))];
    });
    const seen = tables.flatMap(([x, ...columns]) => columns.flatMap((values) => valuesWithin(x, values, this.xRange)));
    let [min, max] = seen.length ? [quantile(seen, 0), quantile(seen, 1)] : [0, 1];
    const { ceiling } = this.panel;
    const capped = ceiling != null && !this.settings.log && min < ceiling && ceiling < max;
    if (capped) max = ceiling;
    this.above = capped ? tables.flatMap(([x, , , y]) => x.filter((_, index) => y[index] > ceiling)) : [];
    const threshold = this.panel.threshold == null ? null : this.scaled(this.panel.threshold);
    // A threshold far above every value would flatten the line; the legend still gives it.
    if (threshold != null && threshold <= (this.settings.log ? max + 2 : max * 4)) [min, max] = [Math.min(min, threshold), Math.max(max, threshold)];
    const fromZero = !this.settings.log && min >= 0 && (!this.panel.noisy || min < max / 4);
    const margin = (max - (fromZero ? 0 : min)) * 0.07 || Math.abs(max) * 0.1 || 1;
    this.yRange = [fromZero ? 0 : min - margin, max + margin];
    return uPlot.join(tables);
  }

  lineOptions() {
    const alone = this.lines.filter((line) => !line.planned && !line.behind).length === 1;
    const series = this.backToFront().flatMap(({ colour, dashed, planned, behind }, index) => {
      const edge = { stroke: this.paint(colour, "55"), width: 0.75, points: { show: false }, pxAlign: 0 };
      const filled = !planned && !behind && !this.panel.noisy && (alone || (index === 0 && this.panel.unit === "bytes"));
      const line = { stroke: this.paint(colour, planned || behind ? "b0" : ""), width: 1.5, dash: dashed ? [5, 4].map((d) => d * uPlot.pxRatio) : [] };
      return [edge, edge, { ...edge, ...line, ...(filled && { fill: (plot) => this.fade(plot, colour), fillTo: () => this.yRange[0] }) }];
    });
    const bands = this.backToFront().map(({ colour }, index) => ({ series: [3 * index + 1, 3 * index + 2], fill: this.paint(colour, "26") }));
    return { series: [{}, ...series], bands, yAxis: this.yAxis() };
  }

  stackData() {
    const [total, ...parts] = this.lines;
    const complete = parts.every((part) => part.shown);
    const levels = stackUp(total.x, parts.map((part) => (part.shown ? part : null)));
    const top = complete ? Array.from(total.high ?? total.y) : levels.at(-1);
    // A first step that compiles for a minute must not flatten the rest, so outliers get an arrow.
    const usual = valuesWithin(total.x, complete ? total.y : top, this.xRange);
    const highest = quantile(valuesWithin(total.x, top, this.xRange), 1);
    const limit = Math.min(highest * 1.07, Math.max(quantile(usual, 0.93) * 1.35, quantile(usual, 0.5) * 1.7)) || highest || 1;
    // A baseline far above would flatten the steps; the legend still gives it.
    const level = this.panel.threshold ?? 0;
    this.yRange = [0, level <= 4 * limit ? Math.max(limit, 1.07 * level) : limit];
    this.above = Array.from(total.x).filter((_, index) => top[index] > this.yRange[1]);
    // A point sits in the middle of its bucket, so the outer ones are drawn on to the ends of the run.
    const [first, last] = this.board.frame.span;
    const padded = (values) => [values[0], ...values, values.at(-1)];
    return [[first - 0.5, ...total.x, last + 0.5], ...[top, ...levels.reverse()].map(padded)];
  }

  stackOptions() {
    const area = (colour, alpha) => ({ fill: this.paint(colour, alpha), width: 0, points: { show: false }, pxAlign: 0 });
    const slowest = area("muted", "24");
    return { series: [{}, slowest, ...this.lines.slice(1).reverse().map(({ colour }) => area(colour))], yAxis: this.yAxis() };
  }

  yAxis() {
    return {
      splits: (_, __, min, max) => (this.settings.log ? logTicks(min, max, 5) : roundTicks(min, max, 5)),
      values: (_, ticks) => {
        const values = ticks.map((tick) => (this.settings.log ? 10 ** tick : tick));
        const small = !this.panel.unit && values.some((value) => value && Math.abs(value) < 1e-3) && !this.settings.log;
        return values.map((value) => {
          if (value === 0) return "0";
          if (small) return value.toExponential(5).replace(/\.?0*e\+?/, "e").replaceAll("-", "−");
          return quantity(value, this.panel.unit, 7, this.settings.log ? value : values.at(-1));
        });
      },
    };
  }

  paint(colour, alpha = "") {
    return () => this.board.colour(colour) + alpha;
  }

  fade({ ctx, bbox }, colour) {
    const gradient = ctx.createLinearGradient(0, bbox.top || 0, 0, (bbox.top || 0) + (bbox.height || 1));
    gradient.addColorStop(0, this.board.colour(colour) + "38");
    gradient.addColorStop(1, this.board.colour(colour) + "05");
    return gradient;
  }

  decorate(plot) {
    const { board, panel } = this;
    plot.ctx.save();
    plot.ctx.setLineDash([]);
    markAbove(plot, this.above, board.colour("muted"));
    if (panel.threshold != null) markLevel(plot, this.scaled(panel.threshold) ?? NaN, board.colour(this.levelColour()));
    for (const line of this.lines.filter((line) => line.shown && !line.planned && !line.behind && !panel.stacked)) {
      const few = panel.noisy && valuesWithin(line.x, line.y, this.xRange).length <= FEW_POINTS;
      const from = few ? 0 : board.running || line.x.length === 1 ? -1 : line.x.length;
      markPoints(plot, Array.from(line.x.slice(from)), Array.from(line.drawn.slice(from), (y) => this.scaled(y)), board.colour(line.colour));
      for (const edge of [line.high, line.low]) if (edge && panel.noisy) this.markSpikes(plot, line, edge);
      for (const kind in NON_FINITE) markNonFinite(plot, line[kind], kind, board.colour("critical"));
    }
    if (panel.skips) markSkipped(plot, board.frame.skipped, board.colour("warning"));
    plot.ctx.restore();
  }

  // One outlier among thousands of merged steps moves only the band's thin edge, so it also gets a dot.
  markSpikes(plot, line, edge) {
    const reach = (index) => Math.abs((this.scaled(edge[index]) ?? NaN) - (this.scaled(line.y[index]) ?? NaN));
    const far = [...line.x.keys()].filter((index) => reach(index) > 0.35 * (this.yRange[1] - this.yRange[0]));
    if (far.length > FEW_POINTS / 2) return;
    markPoints(plot, far.map((index) => line.x[index]), far.map((index) => this.scaled(edge[index])), this.board.colour(line.colour));
  }

  levelColour() {
    return this.panel.stacked ? "text" : "warning";
  }

  drawLegend() {
    const { stacked, threshold_label: level, skips } = this.panel;
    const lines = this.lines.slice(stacked ? 1 : 0);
    const named = lines.length > 1 || stacked || this.timed || lines[0].label.startsWith("rank ");
    const toggles = named ? lines.map(({ label, colour, dashed, shown }) => [label, colour, stacked ? "box" : dashed ? "dash" : "line", shown]) : [];
    const keys = [
      level && [level, this.levelColour(), "dash"],
      skips && this.board.frame.skipped && ["skipped", "warning", "tick"],
      ...Object.entries(NON_FINITE).map(([kind, label]) => lines.some((line) => line[kind]?.length) && [label, "critical", kind]),
    ].filter(Boolean);
    refill(this.legend, [toggles, keys], () => [
      ...toggles.map(([label, colour, shape, shown]) => {
        const toggle = button(element("span", "label", label), `Show or hide ${label}`, () => {
          if (!this.settings.hidden.delete(label)) this.settings.hidden.add(label);
          this.board.draw();
        });
        toggle.className = "nbd-key";
        toggle.prepend(swatch(colour, shape));
        press(toggle, shown);
        return toggle;
      }),
      ...keys.map(([label, colour, shape]) => element("span", "key", swatch(colour, shape), label)),
    ]);
  }

  // What each line has at `x`: its nearest point, or a NaN or infinity if that is about as near.
  readings(x) {
    const pixel = (this.xRange[1] - this.xRange[0]) / (this.plot?.over.clientWidth || 200);
    const ahead = !this.timed && x > (this.board.frame.span?.[1] ?? Infinity) && this.lines.some((line) => line.planned);
    return this.lines.filter((line) => line.shown && Boolean(line.planned) === ahead).flatMap((line) => {
      const index = nearest(line.x, x);
      const distance = index < 0 ? Infinity : Math.abs(line.x[index] - x);
      for (const [kind, text] of Object.entries(NON_FINITE)) {
        const at = line[kind]?.[nearest(line[kind], x)];
        if (Math.abs(at - x) <= Math.max(distance, 3 * pixel)) return [{ line, at, text, nonFinite: true }];
      }
      return index < 0 ? [] : [{ line, index, at: line.x[index], text: quantity(line.y[index], this.panel.unit) }];
    });
  }

  latest() {
    const lines = this.panel.lines.filter((_, index) => this.lines[index].shown && !this.lines[index].planned && !this.lines[index].behind);
    // A run's last step often holds a validation, so its time would contradict the report's typical step.
    if (!lines.length || (this.panel.stacked && !this.board.running)) return {};
    // Of a pair, such as the accuracies in training and in validation, the first alone would mislead.
    const ends = lines.slice(0, lines.length === 2 && !this.panel.unit ? 2 : 1).map((line) => this.endOf(line));
    return { text: ends.flatMap(({ text }) => text ?? []).join(" / "), nonFinite: ends.some((end) => end.nonFinite) };
  }

  endOf(line) {
    const points = line.recent?.x.length ? line.recent : line.points;
    const last = (values) => values?.at(-1) ?? -Infinity;
    const kind = Object.keys(NON_FINITE).find((kind) => Math.max(last(line.recent?.[kind]), last(line.points[kind])) > last(points.x));
    if (kind) return { text: NON_FINITE[kind], nonFinite: true };
    return points.y.length ? { text: quantity(points.y.at(-1), this.panel.unit) } : {};
  }

  // Shows the values at `x`, or the latest ones.
  follow(x) {
    const readings = x == null ? [] : this.readings(x);
    const { text = "", nonFinite = false } = readings[0] ?? this.latest();
    this.value.textContent = text;
    this.value.classList.toggle("nbd-non-finite", nonFinite);
    const dots = readings.filter((reading) => !reading.nonFinite && !this.panel.stacked);
    this.cross(x, dots.map(({ line, index, at }) => [at, this.scaled(line.drawn[index]) ?? NaN, line.colour]));
  }

  describe({ x }) {
    const readings = this.readings(x);
    if (!readings.length) return null;
    const { unit, stacked, skips } = this.panel;
    const { frame } = this.board;
    const closest = readings.reduce((a, b) => (Math.abs(b.at - x) < Math.abs(a.at - x) ? b : a));
    const merged = ({ line, index, at }) => line.low && line.low[index] < line.high[index] && !(at >= line.singleFrom);
    const rough = !closest.nonFinite && (merged(closest) || !Number.isInteger(closest.at));
    const skipped = skips && frame.skipped?.some((step) => Math.abs(step - closest.at) <= (rough ? frame.bucket_steps / 2 : 0));
    const heading = this.timed ? clockTime(closest.at) : `${rough ? "around step" : "step"} ${whole(closest.at)}`;
    const rows = readings.map((reading) => {
      const { line, index, at, text } = reading;
      let remark = "";
      if (line.low && line.low[index] < line.high[index]) remark = `${quantity(line.low[index], unit)} to ${quantity(line.high[index], unit)}`;
      else if (stacked && line !== this.lines[0]) remark = `${Math.round((100 * line.y[index]) / (this.lines[0].y[nearest(this.lines[0].x, at)] || 1))}%`;
      else if (!this.timed && Math.abs(at - closest.at) >= frame.bucket_steps) remark = `step ${whole(at)}`;
      return [swatch(line.colour, stacked && line !== this.lines[0] ? "box" : line.dashed ? "dash" : "line"), line.label, text, remark];
    });
    return { x: closest.at, heading: heading + (skipped ? ", update skipped" : ""), rows };
  }
}
