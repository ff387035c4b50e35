// What is painted over a chart's lines. Positions are in the canvas's own pixels.
import uPlot from "uplot";

function eachInView(plot, xs, paint) {
  const { left, width } = plot.bbox;
  for (const x of xs ?? []) {
    const at = Math.round(plot.valToPos(x, "x", true));
    if (at >= left - 1 && at <= left + width + 1) paint(at);
  }
}

function triangle(ctx, x, y, size) {
  ctx.beginPath();
  ctx.moveTo(x, y - size);
  ctx.lineTo(x + size, y + size * 0.7);
  ctx.lineTo(x - size, y + size * 0.7);
  ctx.fill();
}

// A rule down the chart, under a cross for NaN and a triangle for infinity.
export function markNonFinite(plot, xs, kind, colour) {
  const { ctx, bbox } = plot;
  const unit = uPlot.pxRatio;
  ctx.fillStyle = ctx.strokeStyle = colour;
  ctx.lineWidth = 1.5 * unit;
  let previous = -Infinity;
  eachInView(plot, xs, (x) => {
    ctx.globalAlpha = xs.length > 20 ? 0.15 : 0.5;
    ctx.fillRect(x - unit / 2, bbox.top, unit, bbox.height);
    ctx.globalAlpha = 1;
    if (Math.abs(x - previous) < 8 * unit) return;
    previous = x;
    if (kind === "inf") return triangle(ctx, x, bbox.top - 2 * unit, 4 * unit);
    ctx.beginPath();
    for (const side of [-3, 3]) {
      ctx.moveTo(x - side * unit, bbox.top - 6 * unit);
      ctx.lineTo(x + side * unit, bbox.top);
    }
    ctx.stroke();
  });
}

export function markSkipped(plot, xs, colour) {
  const { ctx, bbox } = plot;
  const unit = uPlot.pxRatio;
  ctx.fillStyle = colour;
  eachInView(plot, xs, (x) => ctx.fillRect(x - unit, bbox.top + bbox.height - 8 * unit, 2 * unit, 8 * unit));
}

// Values above the top of the axis.
export function markAbove(plot, xs, colour) {
  const unit = uPlot.pxRatio;
  plot.ctx.fillStyle = colour;
  let previous = -Infinity;
  eachInView(plot, xs, (x) => x - previous > 6 * unit && triangle(plot.ctx, (previous = x), plot.bbox.top - 4 * unit, 2.5 * unit));
}

export function markLevel(plot, value, colour) {
  const { ctx, bbox } = plot;
  const y = Math.round(plot.valToPos(value, "y", true));
  if (!(y >= bbox.top && y <= bbox.top + bbox.height)) return;
  ctx.fillStyle = colour;
  for (let x = 0; x < bbox.width; x += 7 * uPlot.pxRatio) ctx.fillRect(bbox.left + x, y, 4 * uPlot.pxRatio, uPlot.pxRatio);
}

export function markPoints(plot, xs, ys, colour) {
  const { ctx, bbox } = plot;
  ctx.fillStyle = colour;
  xs.forEach((x, index) => {
    const y = ys[index] == null ? NaN : plot.valToPos(ys[index], "y", true);
    if (!(y >= bbox.top - 1 && y <= bbox.top + bbox.height + 1)) return;
    eachInView(plot, [x], (at) => {
      ctx.beginPath();
      ctx.arc(at, y, 2.5 * uPlot.pxRatio, 0, 2 * Math.PI);
      ctx.fill();
    });
  });
}
